import json
import random
import re
from dataclasses import replace

import pytest

import glowplug as gp
from glowplug.backends.triton.tables import CHOICES, architectures, built_in_table, read_table

VERSION_1 = """version = 1
arch = 120
measured = true
[moe.fp8_block]
measured_on = "a card"
quantize_above = 4
a16 = [{ block_m = 32, block_n = 64, warps = 4, stages = 2, swap = true, down = { warps = 8 } }]
quantized = [
  { up_to = 8, block_m = 64, block_n = 64, block_k = 64, warps = 4, stages = 2 },
  { block_m = 256, block_n = 32, warps = 8, stages = 2 },
]
"""
MOE = gp.MoeSpec(8, 256, 256, 2, format="fp8_block")


def tiles(spec, target):
    routes = gp.select(spec, target).routes
    return [(route.max_tokens, re.search(r"(\d+)-token", route.method)[1]) for route in routes]


@pytest.mark.parametrize("place", ["", "Mine.TOML"])
def test_a_users_table_replaces_its_sections_on_its_architecture(tmp_path, monkeypatch, place):
    others = [(MOE, "sm90"), (gp.GemmSpec(256, 256, format="nvfp4"), "sm120")]
    before = [tiles(*pair) for pair in [(MOE, "sm120"), *others]]
    (tmp_path / "Mine.TOML").write_text(VERSION_1, encoding="utf-8-sig", newline="\r\n")
    with monkeypatch.context() as patch:
        patch.setenv("GLOWPLUG_TABLES", str(tmp_path / place))
        assert tiles(MOE, "rtx5090") == [(16, "32"), (32, "64"), (None, "256")]
        assert [tiles(*pair) for pair in others] == before[1:]
    assert tiles(MOE, "sm120") == before[0]


def test_measured_ranges_stand_and_a_missing_list_is_inherited(tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text("""version = 1
        arch = 90
        [gemm.fp8_block]
        measured_on = "a card"
        a16 = [{ up_to = 8, block_m = 16, block_n = 64, warps = 4, stages = 2 },
               { block_m = 64, block_n = 64, warps = 4, stages = 2 }]""")
    monkeypatch.setenv("GLOWPLUG_TABLES", str(tmp_path))
    spec = gp.GemmSpec(128, 256, format="fp8_block")
    assert tiles(replace(spec, activations="a16"), "sm90") == [(8, "16"), (None, "64")]
    assert gp.select(spec, "sm90").route_for(4096).product == "fp8_block"


def test_explain_says_what_was_measured(tmp_path, glowplug):
    (tmp_path / "a.toml").write_text(VERSION_1)
    command = "explain", "qwen3-30b-a3b-fp8", "--target", "sm120", "--tables", tmp_path
    sources = json.loads(glowplug(*command, "--json")[1])["measured_on"]
    assert (sources["moe.fp8_block"], sources["attention"]) == ("a card", None)
    assert "unmeasured defaults; a card" in glowplug(*command)[1]


@pytest.mark.parametrize("arch", architectures())
def test_a_table_reads_back_as_it_was_written(tmp_path, arch):
    (tmp_path / "a.toml").write_text(built_in_table(arch).to_toml())
    assert read_table(tmp_path / "a.toml") == built_in_table(arch)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "version 2"),
        ("arch = 120", "", "missing required field `arch`"),
        ("arch = 120", 'arch = 120\nextends = "../sm90"', "unknown table '../sm90'"),
        ('measured_on = "a card"', "", "moe.fp8_block has no measured_on"),
        ("moe.fp8_block", "moe.int3", "unknown key 'int3'"),
        ("block_m = 32", "block_m = 48", r"a16\[0\].block_m must be one of 8, 16, 32"),
        ("block_m = 32,", "", r"moe.fp8_block: .*missing required field `block_m`.*a16\[0\]"),
        ("swap = true", "swap = 1", r"moe.fp8_block: Expected `bool`.*a16\[0\].swap"),
        ("{ warps = 8 }", "{ block_m = 16 }", r"unknown field `block_m`.*a16\[0\].down"),
        ("{ warps = 8 }", "{ warps = 3 }", r"a16\[0\].down.warps must be one of 1, 2"),
        ("quantize_above = 4", 'like = "fp8_block"', "has a like of its own"),
        ("quantize_above = 4", "quantize_above = -1", "moe.fp8_block: .*quantize_above"),
        ("up_to = 8,", "", "up_to must rise"),
        ("block_m = 256", "up_to = 9, block_m = 256", "only the last variant goes without"),
    ],
)
def test_a_bad_table_names_the_file_and_the_cause(tmp_path, old, new, message):
    (tmp_path / "a.toml").write_text(VERSION_1.replace(old, new))
    with pytest.raises(ValueError, match=f"a.toml.*{message}"):
        read_table(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("section", "lists"),
    [("gemm.bf16", ["a16"]), ("moe.bf16", ["a16"]), ("attention", ["decode", "prefill"])],
)
def test_the_schema_takes_every_key_that_the_tuner_searches(tmp_path, section, lists):
    values = {key: choices[-1] for key, choices in CHOICES[section.partition(".")[0]].items()}
    row = ", ".join(f"{key} = {json.dumps(value)}" for key, value in values.items())
    lines = [
        "version = 1",
        "arch = 90",
        f"[{section}]",
        *(f"{kind} = [{{{row}}}]" for kind in lists),
    ]
    (tmp_path / "a.toml").write_text("\n".join(lines))
    (variant,) = read_table(tmp_path / "a.toml").sections[section].lists[lists[0]]
    assert vars(variant).items() >= values.items()


def test_a_table_cannot_claim_tensor_cores_that_the_card_lacks(tmp_path, glowplug):
    (tmp_path / "a.toml").write_text(VERSION_1.replace("120", "90").replace("fp8_block", "nvfp4"))
    status, _, err = glowplug("explain", "llama-3.1-8b", "--tables", tmp_path)
    assert status == 2
    assert "SM90 cannot run moe.nvfp4.quantized" in err


def test_any_value_anywhere_gives_a_table_or_a_value_error(tmp_path):
    generator, refused = random.Random(0), 0
    junk = ["-1", "0", "1.5", "true", '"x"', "[]", "[[]]", "{}", "[{}]", "nan", "4", "64"]
    values = list(re.finditer(r'(?<== )(?:\w+|".*"|\[.*\]|\{ warps = 8 \})', VERSION_1))
    for _ in range(300):
        found = generator.choice(values)
        text = VERSION_1[: found.start()] + generator.choice(junk) + VERSION_1[found.end() :]
        (tmp_path / "a.toml").write_text(text)
        try:
            read_table(tmp_path / "a.toml")
        except ValueError:
            refused += 1
    assert 100 < refused < 300
