"""How layers appear to `torch.compile` and to autograd.

A custom op can take only tensors and plain values. So it gets a layer's buffers as a list, and a
key: a JSON string of the spec, the requested back end and the buffers' names. Equal layers have
equal keys, so one compiled graph serves all of them, and a key means the same in the next process.

Eager calls do not come here, since a custom op costs more host time than most launches.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import check_count
from glowplug.backends.base import Plan
from glowplug.jit.runtime import runtime_for
from glowplug.layers.calls import (
    attend_into,
    attend_to_latents,
    attend_with_lse,
    has_no_keys,
    run_gemm_into,
    run_plan,
    run_plan_into,
    write_cache,
)
from glowplug.layers.gradients import linear_gradient, moe_gradients
from glowplug.ops import SPECS, Spec
from glowplug.selection import BackendChoice, check_backend_choice, select_on

NO_BACKWARD = (
    "this Glowplug layer is for inference: it has no backward pass. Of the built-in layers, Linear "
    "and MoE have one, and PagedAttention does not. To train, attend with torch's "
    "scaled_dot_product_attention, as a transformers model does in a call whose cache is empty"
)


def layer_key(spec: Spec, backend: BackendChoice, buffer_names: list[str]) -> str:
    """Return the string by which a custom op knows a layer."""
    return json.dumps([spec.op, spec.to_dict(), backend, buffer_names])


@cache
def parse_key(key: str) -> tuple[Any, Any, list[str]]:
    """Undo `layer_key`: return the spec, the requested back end and the buffers' names."""
    op, fields, backend, buffer_names = json.loads(key)
    return SPECS[op](**fields), check_backend_choice(backend), buffer_names


def resolve_key(
    key: str, device: torch.device, buffers: list[Tensor]
) -> tuple[Plan, dict[str, Tensor]]:
    """Return the plan that a key stands for on `device`, and the buffers by name."""
    spec, backend, buffer_names = parse_key(key)
    plan = select_on(spec, runtime_for(device), backend).plan
    # The list may go on with the buffers of child modules that a user has added.
    return plan, dict(zip(buffer_names, buffers, strict=False))


@torch.library.custom_op("glowplug::linear", mutates_args=())
def linear(x: Tensor, buffers: list[Tensor], key: str) -> Tensor:
    plan, named_buffers = resolve_key(key, x.device, buffers)
    if len(x) == 0:
        return _empty_linear_output(x, buffers, key)
    return run_plan(plan, named_buffers, x).contiguous()


@torch.library.custom_op("glowplug::moe", mutates_args=())
def moe(x: Tensor, ids: Tensor, weights: Tensor, buffers: list[Tensor], key: str) -> Tensor:
    plan, named_buffers = resolve_key(key, x.device, buffers)
    if len(x) == 0:
        return _empty_like_first_input(x)
    return run_plan(plan, named_buffers, x, ids, weights).contiguous()


@torch.library.custom_op("glowplug::attention", mutates_args=())
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_query_len: int,
    buffers: list[Tensor],
    key: str,
) -> Tensor:
    check_count("max_query_len", max_query_len, minimum=min(len(q), 1))
    if has_no_keys(q, k_cache, page_table):
        return q.new_zeros(q.shape)
    plan, named_buffers = resolve_key(key, q.device, buffers)
    inputs = q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q, max_query_len
    return run_plan(plan, named_buffers, *inputs)


@torch.library.custom_op("glowplug::attention_with_lse", mutates_args=())
def attention_with_lse(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_query_len: int,
    buffers: list[Tensor],
    key: str,
) -> tuple[Tensor, Tensor]:
    check_count("max_query_len", max_query_len, minimum=min(len(q), 1))
    plan, named_buffers = resolve_key(key, q.device, buffers)
    inputs = q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q, max_query_len
    out, lse = attend_with_lse(None, plan, named_buffers, *inputs)
    return out.contiguous(), lse.contiguous()


# Calls with `out=`. An op that writes to an argument can have no backward pass, so the layers do
# not come here if autograd must see the call.


@torch.library.custom_op("glowplug::linear_into", mutates_args=("out",))
def linear_into(out: Tensor, x: Tensor, buffers: list[Tensor], key: str) -> None:
    plan, named_buffers = resolve_key(key, x.device, buffers)
    run_gemm_into(out, plan, named_buffers, x)


@torch.library.custom_op("glowplug::moe_into", mutates_args=("out",))
def moe_into(
    out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, buffers: list[Tensor], key: str
) -> None:
    plan, named_buffers = resolve_key(key, x.device, buffers)
    if len(x) > 0:
        run_plan_into(out, plan, named_buffers, x, ids, weights)


@torch.library.custom_op("glowplug::attention_into", mutates_args=("out",))
def attention_into(
    out: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_query_len: int,
    buffers: list[Tensor],
    key: str,
    return_lse: bool,
) -> Tensor:
    """Return the log-sum-exp, or without `return_lse` an empty tensor."""
    check_count("max_query_len", max_query_len, minimum=min(len(q), 1))
    plan, named_buffers = resolve_key(key, q.device, buffers)
    inputs = q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q, max_query_len
    if return_lse:
        _, lse = attend_with_lse(out, plan, named_buffers, *inputs)
        return lse.contiguous()
    attend_into(out, plan, named_buffers, *inputs)
    return _empty_lse(q, return_lse=False)


@torch.library.custom_op("glowplug::write_kv", mutates_args=("k_cache", "v_cache"))
def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    buffers: list[Tensor],
    key: str,
) -> None:
    if len(k) == 0 or len(k_cache) == 0:
        return
    plan, named_buffers = resolve_key(key, k.device, buffers)
    write_cache(plan, named_buffers, k, v, k_cache, v_cache, slots)


@torch.library.custom_op("glowplug::latent_attention", mutates_args=())
def latent_attention(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_query_len: int,
    buffers: list[Tensor],
    key: str,
) -> Tensor:
    check_count("max_query_len", max_query_len, minimum=min(len(q), 1))
    plan, named_buffers = resolve_key(key, q.device, buffers)
    inputs = q, cache, page_table, seq_lens, cu_seqlens_q, max_query_len
    return attend_to_latents(plan, named_buffers, *inputs)


@torch.library.custom_op("glowplug::write_latent", mutates_args=("cache",))
def write_latent(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, buffers: list[Tensor], key: str
) -> None:
    if len(latent) == 0 or len(cache) == 0:
        return
    plan, named_buffers = resolve_key(key, latent.device, buffers)
    write_cache(plan, named_buffers, latent, k_rope, cache, slots)


# Fake implementations, which tell `torch.compile` the shapes of the results.


def _empty_linear_output(x: Tensor, buffers: list[Tensor], key: str) -> Tensor:
    spec, _, _ = parse_key(key)
    return x.new_empty((x.shape[0], spec.n))


def _empty_like_first_input(first: Tensor, *others: Any) -> Tensor:
    return first.new_empty(first.shape)


def _empty_lse(q: Tensor, *, return_lse: bool) -> Tensor:
    return q.new_empty(q.shape[:2] if return_lse else (0,), dtype=torch.float32)


def _empty_output_and_lse(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), _empty_lse(q, return_lse=True)


def _empty_result_of_attention_into(out: Tensor, q: Tensor, *others: Any) -> Tensor:
    *_, return_lse = others
    return _empty_lse(q, return_lse=return_lse)


def _empty_latents(q: Tensor, *others: Any) -> Tensor:
    *_, key = others
    spec, _, _ = parse_key(key)
    return q.new_empty((*q.shape[:2], spec.latent_dim))


linear.register_fake(_empty_linear_output)
moe.register_fake(_empty_like_first_input)
attention.register_fake(_empty_like_first_input)
attention_with_lse.register_fake(_empty_output_and_lse)
linear_into.register_fake(lambda *arguments: None)
moe_into.register_fake(lambda *arguments: None)
attention_into.register_fake(_empty_result_of_attention_into)
write_kv.register_fake(lambda *arguments: None)
latent_attention.register_fake(_empty_latents)
write_latent.register_fake(lambda *arguments: None)


# Autograd for `Linear` and `MoE`.


@torch.library.custom_op("glowplug::linear_backward", mutates_args=())
def linear_backward(grad: Tensor, buffers: list[Tensor], key: str) -> Tensor:
    plan, named_buffers = resolve_key(key, grad.device, buffers)
    return linear_gradient(parse_key(key)[0], plan.layout, named_buffers, grad)


# It reads the routing on the host.
@torch.library.custom_op(
    "glowplug::moe_backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def moe_backward(
    grad: Tensor, x: Tensor, ids: Tensor, weights: Tensor, buffers: list[Tensor], key: str
) -> tuple[Tensor, Tensor]:
    plan, named_buffers = resolve_key(key, grad.device, buffers)
    return moe_gradients(parse_key(key)[0], plan.layout, named_buffers, grad, x, ids, weights)


def _empty_linear_gradient(grad: Tensor, buffers: list[Tensor], key: str) -> Tensor:
    spec, _, _ = parse_key(key)
    return grad.new_empty((grad.shape[0], spec.k))


def _empty_moe_gradients(
    grad: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _save_linear_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _x, buffers, ctx.key = inputs
    ctx.save_for_backward(*buffers)


def _save_moe_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ids, weights, buffers, ctx.key = inputs
    ctx.save_for_backward(x, ids, weights, *buffers)


def _linear_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    buffers = list(ctx.saved_tensors)
    return linear_backward(grad, buffers, ctx.key), [None] * len(buffers), None


def _moe_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, ids, weights, *buffers = ctx.saved_tensors
    grad_x, grad_weights = moe_backward(grad, x, ids, weights, buffers, ctx.key)
    return grad_x, None, grad_weights, [None] * len(buffers), None


linear_backward.register_fake(_empty_linear_gradient)
moe_backward.register_fake(_empty_moe_gradients)
linear.register_autograd(_linear_gradients, setup_context=_save_linear_inputs)
moe.register_autograd(_moe_gradients, setup_context=_save_moe_inputs)


# Autograd for other layers. A forward pass works on inputs that require gradients; only a backward
# pass raises.


# `torch.compile` traces the backward pass even if it never runs, so the error has to be an op.
@torch.library.custom_op("glowplug::no_backward", mutates_args=())
def _no_backward(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(NO_BACKWARD)


_no_backward.register_fake(lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype))


def _save_input_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Note, by position, the inputs that need a gradient and those that are lists of tensors."""
    ctx.num_inputs = len(inputs)
    ctx.shapes_and_dtypes = {}
    ctx.list_lengths = {}
    for position, value in enumerate(inputs):
        if isinstance(value, Tensor) and value.requires_grad:
            ctx.shapes_and_dtypes[position] = list(value.shape), value.dtype
        elif isinstance(value, list) and value:
            ctx.list_lengths[position] = len(value)


def _failing_backward(ctx: Any, grad: Tensor, *other_grads: Tensor) -> tuple[Any, ...]:
    gradients: list[Any] = [None] * ctx.num_inputs
    for position, (shape, dtype) in ctx.shapes_and_dtypes.items():
        gradients[position] = _no_backward(grad, shape, dtype)
    # torch expects a list of gradients for a list of tensors.
    for position, length in ctx.list_lengths.items():
        gradients[position] = [None] * length
    return tuple(gradients)


def forbid_backward(op: torch.library.CustomOpDef) -> None:
    """Give a layer's custom op a backward pass that can be traced, and raises if it is run."""
    op.register_autograd(_failing_backward, setup_context=_save_input_shapes)


forbid_backward(attention)
forbid_backward(attention_with_lse)
forbid_backward(latent_attention)


class InferenceOnly(torch.autograd.Function):
    """The eager twin of `forbid_backward`: `apply(run, *arguments)` returns `run(*arguments)`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(NO_BACKWARD)


class _FailingBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.gradient_types = [(list(source.shape), source.dtype) for source in sources]
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_no_backward(grad, shape, dtype) for shape, dtype in ctx.gradient_types)


def with_failing_backward(result: Tensor, *sources: Tensor) -> Tensor:
    """Return `result` as a function of `sources`, whose backward pass raises as a layer's does.

    An op that changes its arguments cannot have a backward pass of its own.
    """
    return _FailingBackward.apply(result, *sources)
