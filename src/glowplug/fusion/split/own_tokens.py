"""Sequence parallelism inside the op: normalize a rank's own tokens, and gather the result."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from glowplug.fusion.op import Launch, Reader, multiply_rows, plan_launches, reads_operands
from glowplug.fusion.split.call import SumCall
from glowplug.fusion.split.forms import runs_alike_in_chunks
from glowplug.fusion.split.rows import RMS_NORM, normalize
from glowplug.layers.calls import run_gemm_into, run_plan
from glowplug.parallel.overlap import all_gather_and_consume
from glowplug.parallel.tokens import TokenSplit


def normalize_and_gather(
    call: SumCall,
    split: TokenSplit,
    inputs: dict[str, Tensor],
    readers: Sequence[Reader],
    *,
    overlaps: bool,
) -> list[Tensor]:
    """Return the split sum, and then each reader's output or else the rows, for all tokens.

    inputs: the norm's, with `[chunk, width]` for "x" and for "residual".
    """
    assert call.norm is not None
    own = inputs["x"]
    # A graph has one shape for the sum, whether or not the token count is above the threshold.
    total = own.new_empty((split.tokens, own.shape[1]))
    own_sum = total[: split.chunk]
    in_chunks = overlaps and all(
        runs_alike_in_chunks(reader.plan, split.tokens, split.chunk) for reader in readers
    )

    launches = _quantizing_launches(call, readers, split.tokens, own)
    if launches:
        results: dict[int, Tensor] = {}
        for launch in launches:
            operands = launch.run(inputs, {**call.norm, "sum_out": own_sum})
            multiply = _multiply_operands_in_chunks if in_chunks else _multiply_operands
            results |= multiply(split, launch, operands, own)
    else:
        rows = normalize(call.leading_layer, inputs, call.norm, own_sum)
        if not readers:
            results = {0: split.all_gather(rows)}
        elif in_chunks:
            results = _multiply_rows_in_chunks(split, rows, readers)
        else:
            results = multiply_rows(split.all_gather(rows), readers)

    if inputs["x"] is not own_sum:
        own_sum.copy_(inputs["x"])
    return [total, *(results[index].contiguous() for index in range(len(results)))]


def _quantizing_launches(
    call: SumCall, readers: Sequence[Reader], tokens: int, rows: Tensor
) -> list[Launch]:
    """Return the launches whose operands are to be gathered, or none to gather 16-bit rows.

    Rows are smaller than the three operands of FP8 layers that each store an input scale.
    """
    if not call.quantizes or not all(reads_operands(reader.plan) for reader in readers):
        return []
    launches = plan_launches(RMS_NORM, readers, tokens)
    sizes = [launch.quantizer.value_bytes for launch in launches for _ in launch.groups]
    are_larger = len(sizes) > 1 and sum(sizes) > rows.shape[1] * rows.itemsize
    return [] if are_larger else launches


def _multiply_operands(
    split: TokenSplit, launch: Launch, own: list[Any], like: Tensor
) -> dict[int, Tensor]:
    from glowplug.backends.triton.gathering import gather_operands

    operands, _ = gather_operands(split, launch.quantizer.form, own)
    # Beside an operand, a plan reads only the shape and the dtype of its input.
    rows = like[:1].expand(split.tokens, -1)
    return {
        index: run_plan(plan, buffers, rows, operand)
        for group, operand in zip(launch.groups, operands, strict=True)
        for index, plan, buffers in group
    }


def _multiply_operands_in_chunks(
    split: TokenSplit, launch: Launch, own: list[Any], like: Tensor
) -> dict[int, Tensor]:
    from glowplug.backends.triton.gathering import gather_operands_and_consume

    outputs = _padded_outputs(split, [reader for group in launch.groups for reader in group], like)

    def consume(rank: int, operands: list[Any]) -> None:
        for group, operand in zip(launch.groups, operands, strict=True):
            for index, plan, buffers in group:
                outputs[index][split.rows_of(rank)] = run_plan(plan, buffers, like, operand)

    gather_operands_and_consume(split, own, consume)
    return {index: output[: split.tokens] for index, output in outputs.items()}


def _multiply_rows_in_chunks(
    split: TokenSplit, own: Tensor, readers: Sequence[Reader]
) -> dict[int, Tensor]:
    outputs = _padded_outputs(split, readers, own)

    def consume(rank: int, tensors: list[Tensor]) -> None:
        (rows,) = tensors
        for index, plan, buffers in readers:
            run_gemm_into(outputs[index][split.rows_of(rank)], plan, buffers, rows)

    all_gather_and_consume(split.exchange, [own], consume)
    return {index: output[: split.tokens] for index, output in outputs.items()}


def _padded_outputs(
    split: TokenSplit, readers: Sequence[Reader], like: Tensor
) -> dict[int, Tensor]:
    return {index: like.new_empty((split.padded, plan.spec.n)) for index, plan, _ in readers}
