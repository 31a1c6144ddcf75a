"""What each stage runs, and the share of its time limit that each part has."""

import json
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from glowplug._util.resources import default_jobs
from glowplug.bench import races
from glowplug.bench.result_file import ResultFile
from tests.gpu_check.commands import BenchCommand, CheckCommand
from tests.gpu_check.pool import Pool
from tests.gpu_check.record import without_paths

# The values stage runs the command itself.
_CHECK_TEST = "tests/bench/test_on_kernels.py::test_check_passes_on_every_back_end"
# From the simplest kernel to the hardest, and then to whole models. All others come last.
_FILE_ORDER = (
    "tests/backends/triton/test_gemm.py",
    "tests/backends/triton/test_fused.py",
    "tests/backends/triton/test_attention.py",
    "tests/backends/triton/test_moe.py",
    "tests/backends/triton/test_large_offsets.py",
    "tests/fusion/test_gpu.py",
    "tests/warmup/test_gpu.py",
    "tests/hf/test_gpu_smollm2.py",
    "tests/bench/test_on_kernels.py",
    "tests/fusion/test_launch_counts.py",
    "tests/hf/test_kernels.py",
    "tests/hf/test_gpu.py",
)
# The host memory of a test worker, its GPU memory, and what the largest test needs beside that.
_WORKER_HOST_BYTES = 3 * 2**30
_WORKER_GPU_BYTES = 2 * 2**30
_LARGEST_TEST_BYTES = 16 * 2**30
# A benchmark starts no new case after this share of the limit.
_BUDGET_SHARE = 0.8
# A benchmark's budget starts once it has imported torch.
_IMPORT_SECONDS = 5


def values(record, scratch):
    """`glowplug check`, and beside it every kernel test, with launches repeated to find races."""
    arguments = ["--full", "-m", "kernel or gpu_values", "--deselect", _CHECK_TEST]
    check = record.add("check", CheckCommand(["check"], scratch / "check.json", record.log))
    try:
        _run_tests(record, arguments, record.deadline(), _pool_size(), repeats=races.REPEATS)
        check.finish(record.deadline())
    finally:
        check.finish(deadline=0)


def speed(record, scratch):
    """The tests of the timer and then the kernel benchmark, each with the GPU to itself."""
    _run_tests(record, ["-m", "gpu_timer"], record.deadline(0.25), size=1)
    options = ["--vllm", "build/vllm"] if Path("build/vllm").is_dir() else []
    if find_spec("matplotlib"):
        options += ["--plot", record.folder / "bench.png"]
    _run_bench(record, ["launch", "gemm", "attention", "moe"], options, "bench.json")


def end_to_end(record, scratch):
    """CUDA graphs, reloads, blocks and whole models, and then the speed of generation."""
    arguments = ["--full", "-m", "gpu and not gpu_timer and not gpu_values"]
    # Some of these test the order of streams, which a wait after every launch would hide.
    _run_tests(record, arguments, record.deadline(0.65), _pool_size(), first_only=True)
    _run_bench(record, ["generate"], [], "generate.json")


STAGES = {"values": values, "speed": speed, "end-to-end": end_to_end}


def _pool_size():
    spare_bytes = torch.cuda.get_device_properties(0).total_memory - _LARGEST_TEST_BYTES
    return min(default_jobs(_WORKER_HOST_BYTES), max(2, spare_bytes // _WORKER_GPU_BYTES))


def simplest_first(test):
    name = test.partition("::")[0]
    return _FILE_ORDER.index(name) if name in _FILE_ORDER else len(_FILE_ORDER)


def _run_tests(record, arguments, deadline, size, **watch):
    pool = record.add("tests", Pool(arguments, record.log, size, simplest_first, **watch))
    record.say(f"pytest {' '.join(arguments)}, in {size} processes")
    pool.run(deadline, record.note_test)


def _run_bench(record, suites, options, file_name):
    output = record.folder / file_name
    budget = max(1, round(record.deadline(_BUDGET_SHARE) - time.monotonic() - _IMPORT_SECONDS))
    record.say(f"glowplug bench {' '.join(suites)}, with a budget of {budget} s")
    options = [*options, "--budget", budget]
    bench = record.add("bench", BenchCommand(suites, options, output, record.log))
    try:
        record.save()
        bench.finish(record.deadline())
    finally:
        bench.finish(deadline=0)
        if output.exists():
            ResultFile(output).write(without_paths(json.loads(output.read_text())))
