"""`generate --tp` and `bench --tp`, with real torchrun on the loopback address, and gloo."""

import json
import os
import subprocess
import sys

import pytest
import torch

from glowplug.cli import torchrun
from tests.support import ROOT

PROMPT = "--prompt", "word3 word7 word11", "--max-new-tokens", 8, "--dtype", "float32"
# A rank's program: the command, after some lines that change it. It notes its exit status.
PROGRAM = """
import os, signal, sys
import torch.distributed as dist
from glowplug.cli import run
rank = int(os.environ["RANK"])
# torchrun would otherwise end the ranks that are slower to fail.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
{change}
status = run(sys.argv[1:])
assert not dist.is_initialized()
open(f"{{__file__}}.{{rank}}", "w").write(str(status))
sys.exit(status)
"""


def run_torchrun(*arguments, on_gpus=False):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    changes = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "NCCL_SOCKET_IFNAME": "lo"}
    if not on_gpus:
        changes["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | changes,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )


def run_changed(folder, change, *arguments):
    """Return the ranks' exit statuses, stdout, and the errors on stderr."""
    program = folder / "program.py"
    program.write_text(PROGRAM.format(change=change))
    done = run_torchrun(program, *arguments)
    files = [folder / f"program.py.{rank}" for rank in range(2)]
    assert all(file.exists() for file in files), done.stderr
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    return [int(file.read_text()) for file in files], done.stdout, errors


def save_model(folder, family):
    from tokenizers import Tokenizer, models, pre_tokenizers

    from tests.hf.support import tiny, transformers

    tiny(family).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"word{i}": i for i in range(96)}, unk_token="word0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("transformers")
    return save_model(tmp_path / "model", "mixtral")


@pytest.mark.slow
def test_two_ranks_print_the_text_of_one(glowplug, folder):
    status, expected, _ = glowplug("generate", folder, *PROMPT)
    assert (status, len(expected.split())) == (0, 8)
    done = run_torchrun("-m", "glowplug", "generate", folder, *PROMPT, "--tp", 2)
    assert (done.returncode, done.stdout) == (0, expected), done.stderr
    assert done.stderr.count("late compiles") == done.stderr.count("On 2 ranks: load") == 1


@pytest.mark.full
def test_sampling_with_whole_experts_as_json(glowplug, folder, tmp_path):
    flags = *PROMPT, "--temperature", 2, "--seed", 5, "--json"
    expected = json.loads(glowplug("generate", folder, *flags)[1])
    change = """
import glowplug as gp
load = gp.hf.load
def checked_load(*arguments, **options):
    model = load(*arguments, **options)
    assert {each.spec.num_experts for each in model.modules() if isinstance(each, gp.MoE)} == {2}
    return model
gp.hf.load = checked_load
"""
    command = "generate", folder, *flags, "--tp", 2, "--expert-parallel"
    statuses, out, _ = run_changed(tmp_path, change, *command)
    summary = json.loads(out)
    assert (statuses, summary["ranks"], expected["ranks"]) == ([0, 0], 2, 1)
    assert summary["text"] == expected["text"]


FAILS_WHILE_GENERATING = """
import torch
from glowplug.hf.text import TokenClock
def fail(*_):
    raise torch.OutOfMemoryError("no room")
if rank == 1:
    TokenClock.put = fail
"""
IS_LATE = """
import time
import glowplug.cli.generate
if rank == 1:
    sys.modules["glowplug.cli.generate"]._check_vocabulary = lambda *_, **__: time.sleep(20)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        ("", ["--tp=4"], "--tp 4 needs 4 ranks, and torchrun has started 2"),
        ("if rank: sys.argv[2] += '/none'", ["--tp=2"], "error: rank 1: "),
        ("if rank: sys.argv[4] = 'word5'", ["--tp=2"], "must have the same prompt"),
        (FAILS_WHILE_GENERATING, ["--tp=2"], "error: rank 1"),
        (IS_LATE, ["--tp=2", "--timeout=10"], "rank 1"),
    ],
    ids=["size", "folder", "prompt", "generating", "timeout"],
)
def test_a_failure_shows_once_and_ends_all_ranks(folder, tmp_path, change, flags, words):
    statuses, out, errors = run_changed(tmp_path, change, "generate", folder, *PROMPT, *flags)
    assert (0 in statuses, out, len(errors)) == (False, "", 1), errors
    assert words in errors[0]


def pose_as_rank(monkeypatch, size, *, local_size=None, gpus=0):
    values = {"RANK": 1, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": local_size or size}
    for name, value in (values | {"LOCAL_RANK": 1 % (local_size or size)}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(os, "getsid", lambda _: os.getpid())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)


RIGHT = "Run: torchrun --nproc-per-node 2 -m glowplug"


@pytest.mark.parametrize(
    ("size", "command", "message"),
    [
        (1, "generate m --prompt a --tp 2", f"{RIGHT} generate MODEL --prompt TEXT --tp 2"),
        (1, "generate m --prompt a --tp 0", "--tp must be between 1"),
        (1, "bench generate --tp 2", f"the only one. {RIGHT} bench generate --tp 2"),
        (2, "generate m --prompt a", f"--tp is not given. {RIGHT} generate MODEL"),
        (4, "generate m --prompt a --tp 2", f"torchrun has started 4. {RIGHT}"),
        (2, "bench", f"--tp is not given. {RIGHT} bench generate --tp 2"),
        (2, "bench llama-3.1-8b --tp 2", "only a generate suite runs on several ranks"),
        (2, "bench generate --tp 2 --timeout 0", "--timeout must be"),
        (2, "bench generate --tp 2 --quantize nvfp4", "quantize applies to a MODEL"),
        (2, "serve m", "rank 1: serve runs on one rank"),
    ],
)
def test_a_wrong_launch_gives_the_right_command(glowplug, monkeypatch, size, command, message):
    if size > 1:
        pose_as_rank(monkeypatch, size)
    status, out, err = glowplug(*command.split())
    assert (status, out) == (2, "")
    assert message in err


def test_a_program_that_a_rank_has_started_runs_alone(glowplug, monkeypatch, folder):
    expected = glowplug("generate", folder, *PROMPT)[:2]
    pose_as_rank(monkeypatch, 2)
    monkeypatch.setattr(os, "getsid", lambda _: os.getppid())
    assert glowplug("generate", folder, *PROMPT)[:2] == expected
    assert glowplug("serve", folder, "--port=-1")[2].startswith("error: --port")
    assert glowplug("bench", "launch", "--output", folder)[2].startswith("error: cannot write")


def test_each_rank_gets_a_gpu_of_its_own(monkeypatch):
    def own_device(device, **machine):
        pose_as_rank(monkeypatch, 4, **machine)
        return str(torchrun.own_device("generate MODEL", device))

    assert own_device(None, gpus=4) == own_device("cuda", gpus=8) == "cuda:1"
    assert own_device("cpu", gpus=1) == own_device(None) == "cpu"
    assert own_device("cuda:1", local_size=1, gpus=2) == "cuda:1"
    with pytest.raises(ValueError, match="all 4 ranks on one GPU"):
        own_device("cuda:0", gpus=4)
    with pytest.raises(ValueError, match=f"GPUs for 2. {RIGHT} generate MODEL --tp 2"):
        own_device(None, gpus=2)
    with pytest.raises(ValueError, match="torch finds none"):
        own_device("cuda")


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--tp=2", "split by width: a rank holds 384 of each expert's 768"),
        ("--tp=4", "split by expert: a rank holds 32 of 128 experts whole"),
        ("--tp=2 --expert-parallel", "split by expert: a rank holds 64 of 128 experts whole"),
        ("--tp=4 --no-expert-parallel", "cuts fp8_block's blocks of 128"),
        ("--tp=4 --sliced-experts", "cuts fp8_block's blocks of 128"),
    ],
)
def test_explain_shows_how_experts_are_split(glowplug, flags, note):
    command = "explain qwen3-30b-a3b-fp8 --target sm120 --json"
    assert note in "".join(glowplug(*command.split(), *flags.split())[1:])


ON_THE_CPU = """
import types, torch, glowplug as gp
from glowplug.bench import machine
machine.find_bench_gpu = lambda: types.SimpleNamespace(
    device=torch.device("cpu"), target=gp.Target.parse("h100")
)
machine.measure_bandwidth = lambda _: 1e9
"""
SUITE = """
version = 1
measure = "generate"

[[cases]]
model = "tiny"
formats = ["fp8_block", "nvfp4"]
prompt_tokens = 9
new_tokens = 3
first_token_prompts = [5, 600]

[cases.config]
model_type = "llama"
vocab_size = 96
hidden_size = 128
intermediate_size = 128
num_hidden_layers = 1
num_attention_heads = 4
num_key_value_heads = 2
"""


@pytest.mark.full
def test_the_benchmark_on_two_ranks(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    suite, output, scratch = tmp_path / "tiny.toml", tmp_path / "out.json", tmp_path / "scratch"
    suite.write_text(SUITE)
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = "bench", suite, "--tp=2", "--output", output
    statuses, out, _ = run_changed(tmp_path, ON_THE_CPU, *command)
    report = json.loads(output.read_text())
    results = {result["id"]: result for result in report["results"]}
    # Half of this model's width is no whole block of scales. The run goes on, and then fails.
    refused = results.pop("generate: tiny fp8_block: batch 1, 9+3, tp 2")
    assert "blocks of 128" in refused["failure"]
    assert (statuses, report["skipped"]) == ([1, 1], [])
    assert list(results) == [
        "generate: tiny nvfp4: batch 1, 9+3, tp 2",
        "first token: tiny nvfp4: batch 1, 5+1, tp 2",
        "first token: tiny nvfp4: batch 1, 600+1, tp 2",
    ]
    for result, tokens in zip(results.values(), (1, 5, 600), strict=True):
        assert (result["ranks"], result["late_compiles"], result["failure"]) == (2, 0, None)
        assert result["tokens_per_second"] == pytest.approx(1e6 * tokens / result["time_us"])
    assert out.count("tiny: time to first token") == 1
    assert not list(scratch.glob("glowplug-bench-*"))
