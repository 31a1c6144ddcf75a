import random
import re

import pytest
import torch

import glowplug as gp
from glowplug.bench.cases import Case
from glowplug.bench.peers import all_peers
from glowplug.bench.problems import Operands, make_problem
from glowplug.bench.suites import built_in_suites, find_suite
from glowplug.models import read_model
from tests.support import SHARED, needs_shared

SUITE = """version = 1
[[cases]]
op = "gemm"
layers = [{ n = 64, k = 32 }, { n = 64, k = 32 }]
options = [{ format = "nvfp4" }, { format = "nvfp4", dtype = "float16" }]
tokens = [1, 8]
[[cases]]
op = "attention"
layers = [{ num_heads = 2, num_kv_heads = 1, head_dim = 64 }]
batches = [[3, 2, 9]]
[[goals]]
name = "fast"
where = { tokens = [1, 4], n = 64 }
against = "bandwidth"
at_least = 0.5
"""


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        (tmp_path / "Mine.TOML").write_text(text, **options)
        return find_suite(str(tmp_path / "Mine.TOML"))

    return read_text


def test_a_users_suite_as_windows_saves_it(read):
    suite = read(SUITE, encoding="utf-8-sig", newline="\r\n")
    assert [f"{case.layer}: {case.size}" for case in suite.cases] == [
        "gemm 64x32 nvfp4: 1",
        "gemm 64x32 nvfp4: 8",
        "gemm 64x32 nvfp4 dtype=float16: 1",
        "gemm 64x32 nvfp4 dtype=float16: 8",
        "attention 2/1x64: 3x2@9",
    ]
    assert list(map(suite.goals[0].covers, suite.cases)) == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "version 2"),
        ("[1, 8]", "[0]", "tokens must be between 1"),
        ("[1, 8]", str(list(range(1, 9000))), "limit of 10000 cases"),
        ("[3, 2, 9]", "[3, 9, 2]", "context must be between 9"),
        ("[3, 2, 9]", "3", r"a batch must be \[sequences"),
        ("head_dim = 64", "dim = 64", "unknown key 'dim'"),
        ("n = 64 }\nagainst", "n = 65 }\nagainst", "'fast' matches no case"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_suite_names_the_file_and_the_cause(read, old, new, message):
    with pytest.raises(ValueError, match=f"Mine.TOML.*{message}"):
        read(SUITE.replace(old, new))


def test_any_value_anywhere_gives_a_suite_or_a_value_error(read):
    generator, refused = random.Random(0), 0
    junk = ["-1", "0", "1.5", "true", '""', '"x"', "[]", "[[]]", "{}", "[{}]", "nan", "2"]
    values = list(re.finditer(r'"\w+"|\b[\d.]+\b|(?<== )\[.*\]', SUITE))
    for _ in range(300):
        found = generator.choice(values)
        try:
            read(SUITE[: found.start()] + generator.choice(junk) + SUITE[found.end() :])
        except ValueError:
            refused += 1
    assert 100 < refused < 300


def test_the_built_in_suites_name_real_peers_and_run_on_triton():
    suites = [find_suite(name.upper()) for name in built_in_suites()]
    assert [suite.name for suite in suites] == [
        "attention",
        "gemm",
        "generate",
        "launch",
        "moe",
        "reload",
        "warmup",
    ]
    peers = {(peer.op, peer.name) for peer in all_peers(gp.Target.parse("sm90"), None)}
    for suite in suites:
        for case in suite.cases:
            assert gp.select(case.spec, "sm90").backend == "triton"
            for goal in filter(lambda goal: goal.covers(case), suite.goals):
                assert goal.against == "bandwidth" or (case.spec.op, goal.against) in peers


@needs_shared
@pytest.mark.parametrize("model", ["Llama-3.1-8B", "Llama-3.1-70B", "Qwen3-30B-A3B"])
def test_the_suites_hold_the_published_shapes(model):
    def shape(spec):
        return str(spec).removesuffix(getattr(spec, "format", ""))

    cases = (case for name in ("gemm", "attention", "moe") for case in find_suite(name).cases)
    timed = {shape(case.spec) for case in cases if case.model == model}
    config = SHARED / "configs" / model.replace("Llama", "Meta-Llama")
    groups = read_model(config, fuse_projections=True).layers
    assert {shape(g.spec) for g in groups if g.names[0] not in ("router", "lm_head")} <= timed


def test_a_model_becomes_a_suite():
    suite = find_suite("llama-3.1-8b", quantize="nvfp4", tp=2)
    assert Case(gp.GemmSpec(2048, 4096, format="nvfp4"), 8192, model="llama-3.1-8b") in suite.cases


@pytest.mark.parametrize(
    ("case", "size", "flops"),
    [
        (Case(gp.GemmSpec(32, 64, format="nvfp4"), 3), 1024 + 128 + 384 + 192, 2 * 3 * 32 * 64),
        (Case(gp.MoeSpec(8, 16, 32, 2), 1), 2 * 3 * 1024 + 64, 2 * 3 * 2 * 512),
        # Two queries see 4 and 5 keys.
        (Case(gp.AttentionSpec(4, 1, 8), 2, 3, 5), 2 * 384 + 2 * 240, 3 * 4 * 9 * 4 * 8),
    ],
)
def test_work_is_counted_and_wrong_answers_show(case, size, flops):
    problem = make_problem(case, Operands(torch.device("cpu")))
    assert (problem.bytes, problem.flops) == (size, flops)
    output = problem.layer("torch")(*problem.inputs)
    assert problem.error(output, quantized=False) < 1e-2
    output[-1] *= 1.1
    assert problem.error(output, quantized=False) > 0.09
    assert problem.error(output * torch.nan, False) == problem.error(output[1:], False) == torch.inf
