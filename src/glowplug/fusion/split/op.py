"""The custom op that replaces a sum over ranks, the residual addition, the norm and its readers.

Which collectives it makes depends on the token count. One op keeps that choice out of the graph.
"""

import math
from typing import Any

import torch
from torch import Tensor

from glowplug._util.launch_mode import end_chain_at_collective
from glowplug.fusion.op import Reader, multiply_rows, produce_and_multiply, resolve_readers
from glowplug.fusion.split.call import SumCall, parse_sum_key
from glowplug.fusion.split.forms import runs_alike_in_chunks
from glowplug.fusion.split.own_tokens import normalize_and_gather
from glowplug.fusion.split.products import product_for
from glowplug.fusion.split.rows import RMS_NORM, normalize
from glowplug.jit.dependent import dependent_launches
from glowplug.layers.custom_ops import resolve_key
from glowplug.parallel.exchange import exchange_for, no_gradient, sum_of_parts
from glowplug.parallel.overlap import produce_and_reduce_scatter
from glowplug.parallel.thresholds import thresholds_of
from glowplug.parallel.tokens import TokenSplit


def run_all_reduce_norm(
    term_inputs: list[Tensor],
    max_query_len: int,
    residual: Tensor | None,
    weight: Tensor | None,
    buffers: list[Tensor],
    key: str,
    after: Tensor | None,
) -> list[Tensor]:
    """Return the sum, and then `[tokens, n]` for each reader, or else the normalized rows.

    The sum and the rows have the shape of the residual, or without one that of the term.

    term_inputs: this rank's term, or the tensors of the product that computes it.
    max_query_len: that of the product's attention, if it has one.
    buffers: those of all readers, one after another.
    key: that of a `SumCall`.
    after: a result of the collective that must come first. It is not read.
    """
    call = parse_sum_key(key)
    shape = _shape_of_sum(call, term_inputs, residual)
    tokens, width = math.prod(shape[:-1]), shape[-1]
    if tokens == 0:
        return _empty_outputs(term_inputs, max_query_len, residual, weight, buffers, key, after)

    device = term_inputs[0].device
    exchange = exchange_for(call.exchange)
    readers = resolve_readers(call.reader_layers, buffers, device)
    inputs = {} if weight is None else {"weight": weight}
    if residual is not None:
        inputs["residual"] = residual.reshape(tokens, width)

    thresholds = thresholds_of(exchange, device) if call.reduce_scatters else None
    if thresholds is None or not thresholds.splits_tokens(tokens):
        term = _whole_term(call, term_inputs, max_query_len)
        if not call.product:
            # An op must not change its inputs.
            term = term.clone(memory_format=torch.contiguous_format)
        inputs["x"] = exchange.all_reduce(term)
        outputs = _on_all_tokens(call, inputs, readers)
    else:
        split = TokenSplit(exchange, tokens)
        overlaps = call.overlaps and thresholds.overlaps(tokens)
        # Most kernels here follow a collective, and all are too long to gain from an early start.
        with dependent_launches(False):
            inputs["x"] = _reduce_scatter(call, split, term_inputs, max_query_len, overlaps)
            outputs = _on_own_tokens(call, split, inputs, readers, overlaps)
        end_chain_at_collective()

    if readers:
        return [outputs[0].view(shape), *outputs[1:]]
    return [output.view(shape) for output in outputs]


all_reduce_norm = torch.library.custom_op(
    "glowplug::all_reduce_norm", run_all_reduce_norm, mutates_args=()
)


def _shape_of_sum(call: SumCall, term_inputs: list[Tensor], residual: Tensor | None) -> Any:
    if residual is not None:
        return residual.shape
    product = product_for(call.product)
    return term_inputs[0].shape if product is None else product.shape(term_inputs)


def _whole_term(call: SumCall, term_inputs: list[Tensor], max_query_len: int) -> Tensor:
    """Return `[tokens, width]`."""
    product = product_for(call.product)
    if product is not None:
        return product.whole(term_inputs, max_query_len)
    (term,) = term_inputs
    return term.reshape(-1, term.shape[-1])


def _reduce_scatter(
    call: SumCall,
    split: TokenSplit,
    term_inputs: list[Tensor],
    max_query_len: int,
    overlaps: bool,
) -> Tensor:
    """Return the sum over ranks for this rank's tokens, `[chunk, width]`."""
    like = term_inputs[0]
    product = product_for(call.product)
    if overlaps and product is not None:
        plan, _ = resolve_key(product.layer_key, like.device, [])
        if runs_alike_in_chunks(plan, split.tokens, split.chunk):
            produce = product.in_chunks(term_inputs, max_query_len, split)
            spec: Any = plan.spec
            parts = produce_and_reduce_scatter(split, produce, spec.n, spec.dtype, like.device)
            # This is one launch, which adds in float32.
            return parts.sum(0, dtype=parts.dtype)
    return sum_of_parts(split.reduce_scatter(_whole_term(call, term_inputs, max_query_len)))


def _on_own_tokens(
    call: SumCall,
    split: TokenSplit,
    inputs: dict[str, Tensor],
    readers: list[Reader],
    overlaps: bool,
) -> list[Tensor]:
    """Do all that follows the reduce-scatter. "x" is its result, which may be overwritten."""
    if "residual" in inputs:
        rows = inputs["residual"]
        inputs["residual"] = rows[: split.chunk] if call.residual_is_split else split.own(rows)
    if call.splits_tokens:
        return normalize_and_gather(call, split, inputs, readers, overlaps=overlaps)
    # Something needs the sum for all tokens. To gather only that saves a collective.
    inputs["x"] = split.all_gather(inputs["x"].add_(inputs.pop("residual")))
    return _on_all_tokens(call, inputs, readers)


def _on_all_tokens(call: SumCall, inputs: dict[str, Tensor], readers: list[Reader]) -> list[Tensor]:
    """Do all that follows the collective. "x" is its result, which may be overwritten."""
    if call.norm is None:
        total = inputs["x"]
        return [total.add_(inputs["residual"]) if "residual" in inputs else total]
    if call.quantizes:
        results = produce_and_multiply(RMS_NORM, inputs, call.norm, readers)
    else:
        rows = normalize(call.leading_layer, inputs, call.norm)
        by_index = multiply_rows(rows, readers) if readers else {0: rows}
        results = [by_index[index].contiguous() for index in range(len(by_index))]
    return [inputs["x"], *results]


def _empty_outputs(
    term_inputs: list[Tensor],
    max_query_len: int,
    residual: Tensor | None,
    weight: Tensor | None,
    buffers: list[Tensor],
    key: str,
    after: Tensor | None,
) -> list[Tensor]:
    call = parse_sum_key(key)
    shape = _shape_of_sum(call, term_inputs, residual)
    shapes = [shape]
    if call.readers:
        shapes += [(math.prod(shape[:-1]), spec.n) for spec, _, _ in call.reader_layers]
    elif call.norm is not None:
        shapes.append(shape)
    return [term_inputs[0].new_empty(each) for each in shapes]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    term_inputs, _, residual, weight, buffers, _, _ = inputs
    ctx.num_buffers = len(buffers)
    ctx.gradient_types = [
        (list(each.shape), each.dtype) if each is not None and each.requires_grad else None
        for each in (*term_inputs, residual, weight)
    ]


def _failing_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    *of_term, of_residual, of_weight = (
        None if each is None else no_gradient(grads[-1], *each) for each in ctx.gradient_types
    )
    return of_term, None, of_residual, of_weight, [None] * ctx.num_buffers, None, None


all_reduce_norm.register_fake(_empty_outputs)
all_reduce_norm.register_autograd(_failing_backward, setup_context=_save_inputs)
