"""Inputs and comparisons that tests of every back end share."""

import itertools
import math
import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.ops import attention

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared data folder is absent")
VLLM = ROOT / "build" / "vllm"
needs_vllm = pytest.mark.skipif(not VLLM.is_dir(), reason="`make vllm` fetches vLLM's kernels")

FORMATS = ("bf16", "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
# int4 has its own layout for the kernels, and never quantizes activations.
ALL_FORMATS = (*FORMATS, "int4")
TARGETS = ("sm89", "sm90", "sm100", "sm120", "sm121")
BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def _cover(cases, size):
    """Return a few of `cases` that between them have every combination of `size` values in any.

    With a size of 1 they show each value of each axis, and with 2 each pair. The choice is greedy.
    """
    # A value is identified by its axis too, since two axes may have equal values.
    combinations_of = {case: set(itertools.combinations(enumerate(case), size)) for case in cases}
    uncovered = set().union(*combinations_of.values())
    times_covered = Counter()

    def merit(case):
        """Prefer the case that covers most, and then the one that repeats least."""
        newly_covered = len(combinations_of[case] & uncovered)
        repeats = sum(times_covered[combination] for combination in combinations_of[case])
        return newly_covered, -repeats

    chosen = []
    while uncovered:
        best = max(combinations_of, key=merit)
        chosen.append(best)
        uncovered -= combinations_of[best]
        times_covered.update(combinations_of[best])
    return chosen


def pairwise(*axes, quick=lambda *case: True):
    """Return every combination of the axes' values as a pytest parameter, marked by its priority.

    - No mark: a few cases that show every value at least once. They always run.
    - `pair`: the further cases that it takes to show every pair of values.
    - `full`: all others, which run only with `--full`.

    A case for which `quick(*case)` is false is always marked `full`.
    """
    cases = list(itertools.product(*axes))
    quick_cases = [case for case in cases if quick(*case)]
    covering_pairs = _cover(quick_cases, size=2)
    covering_values = _cover(covering_pairs, size=1)

    parameters = []
    for case in cases:
        if case in covering_values:
            marks = ()
        elif case in covering_pairs:
            marks = pytest.mark.pair
        else:
            marks = pytest.mark.full
        name = "-".join(str(value).removeprefix("torch.") for value in case)
        parameters.append(pytest.param(*case, marks=marks, id=name))
    return parameters


def assert_rows_close(actual, expected, tolerance=1e-2):
    """Relative error per row, so that one bad row cannot hide among good ones."""
    assert actual.shape == expected.shape
    actual, expected = actual.float().cpu(), expected.cpu()
    assert actual.isfinite().all()
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    assert error.max() < tolerance, f"row {error.argmax()} is off by {error.max():.4f}"


def assert_lse_close(actual, expected):
    """An error in a log-sum-exp is a relative one in the sum. Infinities must match."""
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=2e-3)


def uneven(*shape, dtype=torch.float32):
    """Normal values whose size varies by row and along K, so that a misplaced scale shows."""
    *lead, k = shape
    along_k = (2 ** (2 * torch.rand(math.ceil(k / 16)) - 1)).repeat_interleave(16)[:k]
    return (torch.randn(shape) * along_k * 2 ** (2 * torch.rand(*lead, 1) - 1)).to(dtype)


def weight(form, *shape, dtype=BF16, calibrated=False):
    made = gp.quantize(uneven(*shape).mul(shape[-1] ** -0.5).to(dtype), form)
    if not calibrated:
        return made
    return replace(
        made, input_scale=(1 + torch.rand(shape[:-2])) * 12 / (2688 if form == "nvfp4" else 448)
    )


def experts(form, count, hidden, width, **options):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return [weight(form, count, *shape, **options) for shape in shapes]


def routing(tokens, count, top_k, dtype=torch.int32):
    """Random ids with repeats and some -1, and their weights."""
    ids = torch.randint(count, (tokens, top_k))
    ids[torch.rand(ids.shape) < 0.1] = -1
    return ids.to(dtype), torch.rand(tokens, top_k) + 0.1


def is_quantized(layer, tokens):
    """Whether selection says that the layer quantizes its activations at this token count."""
    return layer.selection.route_for(tokens).activations == "quantized"


def edge_counts(layer):
    """Both ends of every route."""
    ends = {n for route in layer.selection.routes for n in (route.min_tokens, route.max_tokens)}
    return sorted(ends - {None})


@dataclass
class Batch:
    """A paged batch whose unused slots hold NaN, and whose unused table entries are garbage."""

    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    page_table: torch.Tensor
    seq_lens: torch.Tensor
    cu_seqlens_q: torch.Tensor

    @classmethod
    def make(cls, spec, sequences, padding=0, width=None):
        """`sequences` holds (new tokens, length) pairs."""
        size = spec.page_size
        needs = [math.ceil(length / size) for _, length in sequences]
        pages = torch.randperm(sum(needs) + 2).int()
        shape = len(pages), size, spec.num_kv_heads, spec.head_dim
        caches = [torch.full(shape, torch.nan).to(spec.kv_dtype) for _ in "kv"]
        table = torch.full((len(sequences), width or max(*needs, 1)), 2**30, dtype=torch.int32)
        for seq, owned in enumerate(pages[:-2].split(needs)):
            table[seq, : len(owned)] = owned
            new, length = sequences[seq]
            # Pages that have left the window are given back.
            gone = max(0, length - new + 1 - (spec.window or length)) // size
            table[seq, :gone] = 2**30
            position = torch.arange(min(gone * size, length), length)
            for cache in caches:
                values = torch.randn(len(position), *shape[2:]).to(cache.dtype)
                cache[owned[position // size], position % size] = values
        starts = torch.tensor([0, *(new for new, _ in sequences)]).cumsum(0).int()
        q = 2 * torch.randn(int(starts[-1]) + padding, spec.num_heads, spec.head_dim)
        lengths = torch.tensor([length for _, length in sequences], dtype=torch.int32)
        return cls(q.to(spec.dtype), *caches, table, lengths, starts)

    def expected(self, layer):
        return self.expected_with_lse(layer)[0]

    def expected_with_lse(self, layer):
        options = {name: getattr(layer.spec, name) for name in ("scale", "window", "softcap")}
        state = {name: t.cpu() for name, t in layer.named_buffers() if name != "anchor"}
        return attention.reference_with_lse(*self.on("cpu"), **options, **state)

    def on(self, device):
        return [tensor.to(device) for tensor in vars(self).values()]


class PoisonedMemory(TorchDispatchMode):
    """Fill all scratch and outputs with bits that read as NaN, or as -1."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.new_empty.default:
            result.view(-1).view(torch.uint8).fill_(255)
        return result


@contextmanager
def triton_compiles():
    """List every kernel that Triton compiles or loads, as (name, cache hit).

    Its listener hears `triton.compile`. A hit in our own cache only constructs the kernel.
    """
    from triton import knobs
    from triton.compiler import CompiledKernel, compile

    events, previous, construct = [], knobs.compilation.listener, CompiledKernel.__init__

    def constructed(kernel, src, *rest):
        if sys._getframe(1).f_code is not compile.__code__:
            events.append((src.name, True))
        construct(kernel, src, *rest)

    knobs.compilation.listener = lambda src, cache_hit, **_: events.append((src.name, cache_hit))
    CompiledKernel.__init__ = constructed
    try:
        yield events
    finally:
        knobs.compilation.listener, CompiledKernel.__init__ = previous, construct


def python(*arguments, check=True, **environment):
    """Run a new interpreter that sees this checkout."""
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in environment.items()}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert not check or result.returncode == 0, result.stderr
    return result
