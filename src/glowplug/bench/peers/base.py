"""What a peer provides: for a problem, a call that is ready to be timed, or a reason for none."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from glowplug.bench.problems import Problem
from glowplug.ops.attention import AttentionInputs, AttentionSpec
from glowplug.ops.gemm import GemmInputs, GemmSpec
from glowplug.ops.moe import MoeInputs, MoeSpec
from glowplug.target import Target

GemmProblem = Problem[GemmSpec, GemmInputs]
AttentionProblem = Problem[AttentionSpec, AttentionInputs]
MoeProblem = Problem[MoeSpec, MoeInputs]

# Notes on how a peer's timed work differs from a layer's.
PREQUANTIZED = "activations quantized beforehand"
PLANNED = "planned beforehand"

# The errors allowed to other libraries' MoE, by the weights' format. They round gate and up to 16
# bits, so more activations fall on the other side of one of the format's steps.
MOE_TOLERANCES = {
    "bf16": 2e-2,
    "fp8_block": 0.08,
    # A quantizer that orders its arithmetic differently breaks the ties of 16-bit inputs the other
    # way, and the second quantizer spreads that. b12x's CPU references are up to 0.14 from ours.
    "nvfp4": 0.2,
}


class Unavailable(Exception):
    """A peer cannot run a problem. The message says why."""


@dataclass(frozen=True)
class Call:
    """A call that is ready to be checked and timed.

    Attributes:
        run: The work that is timed.
        finish: Brings the result of `run` to what a layer returns. It is not timed.
        quantized: The activations are rounded to the weights' format.
        tolerance: The relative error allowed, if not the op's own.
        note: How the timed work differs from a layer's.
    """

    run: Callable[[], Tensor]
    finish: Callable[[Tensor], Tensor] = lambda output: output
    quantized: bool = False
    tolerance: float | None = None
    note: str | None = None


@dataclass(frozen=True)
class Peer:
    """One library's kernel for one op.

    `prepare` takes a problem of `op`. Whatever it raises becomes the reason in the report.
    """

    name: str
    op: str
    prepare: Callable[[Any], Call]


def peers_of_op(peers: Sequence[Peer], op: str) -> list[Peer]:
    """Return the peers that run `op`. If none does, return one for each name that says so."""
    matching = [peer for peer in peers if peer.op == op]
    if matching:
        return matching

    def refuse(problem: Problem) -> NoReturn:
        raise Unavailable(f"it has no kernel for the op {op}")

    names = dict.fromkeys(peer.name for peer in peers)
    return [Peer(name, op, prepare=refuse) for name in names]


# Each `need_` function raises `Unavailable` unless a problem meets a peer's requirement.


def need_plain_op(problem: Problem) -> None:
    """Peers are wired up only for the plain form of each op."""
    spec = problem.spec
    if isinstance(spec, AttentionSpec):
        features = {
            "an FP8 cache": spec.fp8_cache,
            "a window": spec.window is not None,
            "soft-capping": spec.softcap is not None,
            "sinks": spec.sinks,
        }
    elif isinstance(spec, MoeSpec):
        features = {
            spec.act_fn: spec.act_fn != "silu",
            "no gate": not spec.gated,
            "biases": spec.bias,
        }
    else:
        return
    present = [name for name, is_present in features.items() if is_present]
    if present:
        raise Unavailable(f"it is not timed with {', '.join(present)}")


def need_format(problem: GemmProblem | MoeProblem, *formats: str) -> None:
    if problem.spec.format not in formats:
        raise Unavailable(f"it has no kernel for {problem.spec.format} here")
    if problem.spec.row_scales:
        raise Unavailable("it takes no scale per row")


def need_arch(problem: Problem, archs: Collection[int], what: str = "it") -> int:
    """Return the architecture of the problem's GPU, which must be one of `archs`."""
    target = Target.detect(problem.device)
    if target is None or target.arch not in archs:
        found = "no NVIDIA GPU" if target is None else f"SM{target.arch}"
        wanted = " or ".join(f"SM{arch}" for arch in archs)
        raise Unavailable(f"{what} needs {wanted}; {problem.device} is {found}")
    return target.arch


def need_multiples(problem: Problem, **multiples: int) -> None:
    """Each keyword names a field of the spec, and the number that must divide it."""
    for name, multiple in multiples.items():
        size = getattr(problem.spec, name)
        if size % multiple != 0:
            raise Unavailable(f"it needs {name} to be a multiple of {multiple}, got {size}")


def need_bf16(problem: Problem) -> None:
    if problem.spec.dtype != torch.bfloat16:
        raise Unavailable("it takes only bfloat16 activations here")


def need_cache_in_query_dtype(problem: AttentionProblem) -> None:
    if problem.spec.kv_dtype != problem.spec.dtype:
        raise Unavailable("it needs the cache in the queries' dtype")
