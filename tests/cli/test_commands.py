import json
import subprocess
import sys
import zipfile

import huggingface_hub.errors
import pytest

from glowplug._util.version import __version__
from glowplug.backends import backend_names
from glowplug.jit import compiler
from tests.models.test_models import LLAMA
from tests.support import ROOT, python


def test_the_main_job_builds_real_binaries_and_a_second_process_none(tmp_path):
    command = "-m", "glowplug", "warmup", "--json", "--cache-dir", tmp_path
    results = [python(*command, CUDA_VISIBLE_DEVICES="") for _ in range(2)]
    first, second = (json.loads(result.stdout) for result in results)
    cubins = [path.read_bytes() for path in tmp_path.rglob("*.cubin")]
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
    assert 0 < len(set(cubins)) == len(cubins) == first["binaries"] == first["compiled"] <= 40
    assert (second["compiled"], second["cached"], second["failed"]) == (0, len(cubins), 0)
    assert (first["target"], first["units"]) == ("sm120", 8)
    assert "No GPU was found" in results[0].stderr
    assert "nothing was launched" in results[0].stderr


def test_a_failed_compile_exits_1_with_the_report(glowplug, monkeypatch):
    monkeypatch.setattr(compiler, "build", lambda *_: 1 / 0)
    status, out, err = glowplug("warmup", "llama-3.1-8b", "--target", "h100", "--json")
    # Attention and the fused block fail. The unquantized layers need no binary.
    assert (status, json.loads(out)["failed"], json.loads(out)["target"]) == (1, 2, "h100")
    assert "triton attention 32/8x128: ZeroDivisionError" in err
    assert "fused block 4096 dense" in err


def test_explain(glowplug):
    status, out, _ = glowplug("explain", "Qwen3-30B-A3B-FP8", "--target", "RTX5090", "--json")
    result = json.loads(out)
    assert (status, result["unsupported"]) == (0, [])
    assert [(layer["op"], layer["count"], layer["backend"]) for layer in result["layers"]] == [
        ("gemm", 48, "triton"),
        ("gemm", 96, "triton"),
        ("attention", 48, "triton"),
        ("gemm", 48, "triton"),
        ("gemm", 48, "torch"),
        ("moe", 48, "triton"),
        ("gemm", 1, "torch"),
    ]
    assert result["layers"][0]["spec"]["n"] == 4096
    assert "cuBLAS" in result["layers"][-1]["rejected"]["triton"]
    status, out, err = glowplug(
        "explain", "llama-3.1-8b", "--backend", "triton", "--page-size", 999
    )
    assert status == 0
    assert "not triton: Triton needs pages of at most 256" in out
    assert "the target is sm120" in err


def test_users_text_stays_text(glowplug, tmp_path):
    profile = tmp_path / "a.toml"
    layer = r'{ op = "gemm", name = "[red]\u001b[2J[/x]", n = 8, k = 8 }'
    profile.write_text(f"version = 1\n[[blocks]]\nlayers = [{layer}]")
    assert r"[red]\x1b[2J[/x]" in glowplug("explain", profile)[1]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "\x1b[2J\nx"}))
    for command, expected in ("explain", 0), ("warmup", 2):
        status, out, err = glowplug(command, tmp_path)
        assert status == expected
        assert r"\x1b[2J\nx is not known" in out + err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("warmup --target sm999", "unknown target 'sm999'"),
        ("warmup missing/config.json", "'missing/config.json' is no file"),
        ("warmup ./missing", "is no file, folder or built-in profile"),
        ("warmup --max-tokens 0", "max_tokens must be between 1"),
        ("warmup --max-tokens many", "'--max-tokens'"),
        ("warmup --capture-sizes 1,-2", "positive integers"),
        ("warmup --backend cuda", "unknown backend 'cuda'"),
        ("warmup --backend triton --dtype float32", "Triton needs bfloat16 or float16"),
        ("warmup --tp 3", "tp=3"),
        (f"warmup --cache-dir {__file__}", "is a file"),
        ("warmup --tables missing.toml", "missing.toml: no such file"),
        ("inspect --max-tokens 0", "max_tokens must be between 1"),
        ("inspect --vllm missing", "not an unpacked vLLM wheel"),
        ("check --dtype int8", "dtype must be one of"),
        ("bench gem", "the suites are attention, gemm, generate, launch, moe, reload, warmup"),
        ("bench gemm --tp 2", "tp applies to a MODEL"),
        ("bench --budget 0", "budget must be positive"),
        ("bench --budget nan", "budget must be positive"),
        ("bench --compare missing.json", "missing.json: no such file"),
        ("bench --output .", "not a regular file"),
        ("tune --dry-run --target sm90 --only gemv", "unknown section 'gemv'"),
        ("tune --dry-run --target sm90 --output a.txt", "must end in .toml"),
        ("tune llama-3.1-8b --dry-run --target sm90 --only moe", "nothing to tune"),
        ("explain", "MODEL"),
        ("explain llama-3.1-8b --backend triton,cuda", "unknown backend 'cuda'"),
        ("inspect --backend triton,", "unknown backend ''"),
        ("generate missing --prompt a --backend auto,torch", "unknown backend 'auto'"),
        ("check --backend triton,torch", "unknown backend 'triton,torch'"),
        ("bake", "bake"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(glowplug, arguments, message):
    status, out, err = glowplug(*arguments.split(" ", 2 if "--cache-dir" in arguments else -1))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("side_file", [True, False])
def test_a_hub_id_downloads_only_config_files(glowplug, monkeypatch, tmp_path, side_file):
    files, asked = {"config.json": LLAMA}, []
    if side_file:
        files["hf_quant_config.json"] = {"quantization": {"quant_algo": "NVFP4"}}

    def download(repo, name, **_):
        asked.append((repo, name))
        if name not in files:
            raise huggingface_hub.errors.EntryNotFoundError(name)
        (tmp_path / name).write_text(json.dumps(files[name]))
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    status, out, err = glowplug("explain", "some/model", "--target", "sm120")
    assert (status, "576x576 nvfp4" in out, err) == (0, side_file, "")
    assert asked == [("some/model", "config.json"), ("some/model", "hf_quant_config.json")]


def test_reading_a_config_imports_neither_transformers_nor_the_folders_code(tmp_path):
    remote = {"auto_map": {"AutoConfig": "configuration.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | remote))
    (tmp_path / "configuration.py").write_text("raise SystemExit(1)")
    program = (
        "import sys; from glowplug.cli import run;"
        "print(run(['explain', sys.argv[1], '--target', 'sm90']), 'transformers' in sys.modules)"
    )
    assert python("-c", program, tmp_path).stdout.endswith("0 False\n")


@pytest.mark.full
def test_a_hub_id_offline_is_read_from_the_hubs_cache(tmp_path):
    repo = tmp_path / "models--some--model"
    (repo / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repo / "snapshots" / ("0" * 40) / "config.json").write_text(json.dumps(LLAMA))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("0" * 40)
    hub = {"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 1}
    found = python("-m", "glowplug", "explain", "some/model", "--json", **hub)
    assert len(json.loads(found.stdout)["layers"]) == 6
    assert "could not be asked whether some/model has hf_quant_config.json" in found.stderr
    absent = python("-m", "glowplug", "explain", "some/other", check=False, **hub)
    assert (absent.returncode, absent.stderr.count("\n")) == (2, 1)


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    wheel = pytest.importorskip("hatchling.builders.wheel", reason="needs the dev extra")
    (path,) = wheel.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(path).extractall(tmp_path / "site")
    program = (
        "import glowplug as gp; assert '/site/glowplug/' in gp.__file__;"
        "model, options = 'qwen3-30b-a3b-fp8', {'target': 'sm120', 'max_tokens': 1};"
        "built = gp.warm_up(model, fuse=False, **options).binaries;"
        "assert gp.warm_up(model, dry_run=True, **options).binaries > built > 0;"
        "from glowplug.bench.suites import find_suite; assert find_suite('gemm').cases"
    )
    environment = {"PYTHONPATH": str(tmp_path / "site"), "GLOWPLUG_CACHE_DIR": str(tmp_path / "c")}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


def test_version(glowplug):
    assert glowplug("--version") == (0, f"glowplug {__version__}\n", "")


def test_help_lists_the_back_ends(glowplug):
    status, out, _ = glowplug("explain", "--help")
    assert status == 0
    assert f"({', '.join(backend_names())})" in " ".join(out.split())


def test_several_back_ends_are_an_order_of_preference(glowplug):
    def attention_backend(backend, page_size):
        options = "--target", "h100", "--backend", backend, "--page-size", page_size
        layers = json.loads(glowplug("explain", "llama-3.1-8b", *options, "--json")[1])["layers"]
        (attention,) = [layer for layer in layers if layer["op"] == "attention"]
        return attention["backend"]

    assert attention_backend("torch,triton", page_size=64) == "torch"
    assert attention_backend("triton, torch", page_size=64) == "triton"
    # Triton refuses pages this large.
    assert attention_backend("triton,torch", page_size=999) == "torch"
    assert attention_backend("triton", page_size=999) is None
