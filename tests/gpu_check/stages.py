"""What each stage runs, and the share of its time limit that each part has."""

import json
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from glowplug._util.resources import default_jobs
from glowplug.bench import races
from glowplug.bench.result_file import ResultFile
from tests.gpu_check.commands import BenchCommand, CheckCommand
from tests.gpu_check.pool import Pool
from tests.gpu_check.record import without_paths

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class StageTests:
    """The tests of a stage: all those that the expression `markers` selects.

    pytest imports every test file to find its markers. A file that cannot be imported, or that
    skips itself as a whole, has none. So it counts in the stage's report only if it matches one of
    the glob patterns in `files`.
    """

    markers: str
    files: tuple[str, ...]

    def may_be_in(self, path):
        """Whether the file or folder at `path`, from the checkout's root, holds any of `files`."""
        matches = [match for pattern in self.files for match in ROOT.glob(pattern)]
        return any(match.is_relative_to(ROOT / path) for match in matches)


VALUES_TESTS = StageTests(
    markers="kernel or gpu_values",
    files=(
        "tests/backends/triton/**/test_*.py",
        "tests/backends/vendor/test_check.py",
        "tests/backends/vendor/test_in_models.py",
        "tests/backends/vendor/test_values.py",
        "tests/**/test_on_kernels.py",
        "tests/**/test_split_on_kernels.py",
        "tests/bench/test_block_check.py",
        "tests/decoder/test_as_a_module.py",
        "tests/decoder/test_clamped_experts.py",
        "tests/decoder/test_split_twins.py",
        "tests/extend/test_kernels.py",
        "tests/fusion/test_launch_counts.py",
        "tests/hf/**/test_kernels.py",
        "tests/jit/test_dependent.py",
        "tests/jit/test_residency.py",
        "tests/simulator/test_gpu.py",
        "tests/tuning/test_vendor.py",
        "tests/weights/test_int4.py",
    ),
)
TIMER_TESTS = StageTests(
    markers="gpu_timer", files=("tests/bench/test_gpu_timer.py", "tests/tuning/test_gpu*.py")
)
END_TO_END_TESTS = StageTests(
    markers="gpu and not gpu_timer and not gpu_values",
    files=(
        "tests/backends/**/test_gpu*.py",
        "tests/blocks/test_gpu*.py",
        "tests/cli/test_gpu*.py",
        "tests/conversion/test_gpu*.py",
        "tests/decoder/test_gpu*.py",
        "tests/diffusers/test_gpu*.py",
        "tests/docs/test_snippets.py",
        "tests/formats/test_gpu*.py",
        "tests/fusion/test_gpu*.py",
        "tests/hf/**/test_gpu*.py",
        "tests/layers/test_gpu*.py",
        "tests/sleeping/test_gpu*.py",
        "tests/warmup/test_gpu*.py",
        "tests/weights/test_gpu*.py",
    ),
)
# The values stage leaves this test out, since it runs `glowplug check` itself.
CHECK_TEST = "tests/bench/test_on_kernels.py::test_check_passes_on_every_back_end"
# From the simplest kernel to the hardest, and then to whole models. All others come last.
FILE_ORDER = (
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
    "tests/hf/fused/test_kernels.py",
    "tests/hf/test_gpu.py",
)
# The host memory of a test worker, its GPU memory, and what the largest test needs beside that.
_WORKER_HOST_BYTES = 3 * 2**30
_WORKER_GPU_BYTES = 2 * 2**30
_LARGEST_TEST_BYTES = 16 * 2**30
# The shares of a stage's time limit after which its tests are stopped, to leave time for the rest.
_TIMER_TESTS_SHARE = 0.5
_END_TO_END_TESTS_SHARE = 0.65
# A benchmark starts no new case after this share of the limit.
_BUDGET_SHARE = 0.8
# A benchmark's budget starts once it has imported torch.
_IMPORT_SECONDS = 5


def values(record, scratch):
    """`glowplug check`, and beside it every kernel test, with launches repeated to find races."""
    check = record.add("check", CheckCommand(["check"], scratch / "check.json", record.log))
    try:
        _run_tests(
            record,
            VALUES_TESTS,
            deadline=record.deadline(),
            size=_pool_size(),
            extra_arguments=["--deselect", CHECK_TEST],
            repeats=races.REPEATS,
        )
        check.finish(record.deadline())
    finally:
        check.stop()


def speed(record, scratch):
    """The tests of the timer and tuning, then the benchmarks, each with the GPU to itself."""
    _run_tests(record, TIMER_TESTS, deadline=record.deadline(_TIMER_TESTS_SHARE), size=1)
    options = []
    if Path("build/vllm").is_dir():
        options += ["--vllm", "build/vllm"]
    if find_spec("matplotlib"):
        options += ["--plot", record.folder / "bench.png"]
    _run_bench(record, ["launch", "gemm", "attention", "moe"], options, file_name="bench.json")


def end_to_end(record, scratch):
    """CUDA graphs, reloads, blocks and whole models, and then the speed of generation."""
    _run_tests(
        record,
        END_TO_END_TESTS,
        deadline=record.deadline(_END_TO_END_TESTS_SHARE),
        size=_pool_size(),
        # Some of these test the order of streams, which a wait after every launch would hide.
        first_only=True,
    )
    _run_bench(record, ["generate"], options=[], file_name="generate.json")


STAGES = {"values": values, "speed": speed, "end-to-end": end_to_end}


def _pool_size():
    """Return how many test workers fit in the host's and the GPU's memory."""
    spare_gpu_bytes = torch.cuda.get_device_properties(0).total_memory - _LARGEST_TEST_BYTES
    fit_on_gpu = max(2, spare_gpu_bytes // _WORKER_GPU_BYTES)
    return min(default_jobs(_WORKER_HOST_BYTES), fit_on_gpu)


def simplest_first(test):
    """The key that sorts the ids of tests by `FILE_ORDER`."""
    file = test.partition("::")[0]
    return FILE_ORDER.index(file) if file in FILE_ORDER else len(FILE_ORDER)


def _run_tests(record, tests, *, deadline, size, extra_arguments=(), repeats=0, first_only=False):
    arguments = ["--full", "-m", tests.markers, *extra_arguments]
    pool = Pool(
        arguments,
        record.log,
        size=size,
        order=simplest_first,
        is_relevant=tests.may_be_in,
        repeats=repeats,
        first_only=first_only,
    )
    record.add("tests", pool)
    record.say(f"pytest {' '.join(arguments)}, in {size} processes")
    pool.run(deadline, record.note_test)


def _run_bench(record, suites, options, file_name):
    output = record.folder / file_name
    seconds_left = record.deadline(_BUDGET_SHARE) - time.monotonic()
    budget = max(1, round(seconds_left - _IMPORT_SECONDS))
    record.say(f"glowplug bench {' '.join(suites)}, with a budget of {budget} s")
    options = [*options, "--budget", budget]
    bench = record.add("bench", BenchCommand(suites, options, output, record.log))
    try:
        record.save()
        bench.finish(record.deadline())
    finally:
        bench.stop()
        if output.exists():
            ResultFile(output).write(without_paths(json.loads(output.read_text())))
