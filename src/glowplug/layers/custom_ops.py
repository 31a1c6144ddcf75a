"""How layers appear to `torch.compile` and to autograd.

An op names its layer by a string of spec and back end. Equal layers share it, so one graph serves
all of them, and it means the same in the next process.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import check_count
from glowplug.jit.runtime import runtime_for
from glowplug.layers.calls import run_plan, write_cache
from glowplug.ops import SPECS, Spec
from glowplug.selection import check_backend_choice, select_on

_NO_BACKWARD = "Glowplug layers are for inference: they have no backward pass"


def layer_key(spec: Spec, backend: str, buffer_names: list[str]) -> str:
    return json.dumps([spec.op, spec.to_dict(), backend, buffer_names])


@cache
def parse_key(key: str) -> tuple[Any, str, list[str]]:
    op, fields, backend, buffer_names = json.loads(key)
    return SPECS[op](**fields), check_backend_choice(backend), buffer_names


def _resolve(
    key: str, device: torch.device, buffers: list[Tensor]
) -> tuple[Any, dict[str, Tensor]]:
    spec, backend, names = parse_key(key)
    plan = select_on(spec, runtime_for(device), backend).plan
    return plan, dict(zip(names, buffers, strict=False))


@torch.library.custom_op("glowplug::linear", mutates_args=())
def linear(x: Tensor, buffers: list[Tensor], key: str) -> Tensor:
    plan, named = _resolve(key, x.device, buffers)
    return run_plan(plan, named, x).contiguous() if len(x) else _linear_like(x, buffers, key)


@torch.library.custom_op("glowplug::moe", mutates_args=())
def moe(x: Tensor, ids: Tensor, weights: Tensor, buffers: list[Tensor], key: str) -> Tensor:
    plan, named = _resolve(key, x.device, buffers)
    return run_plan(plan, named, x, ids, weights).contiguous() if len(x) else _like_first(x)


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
    if not (len(q) and page_table.numel() and len(k_cache)):
        return q.new_zeros(q.shape)
    plan, named = _resolve(key, q.device, buffers)
    return run_plan(
        plan, named, q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q, max_query_len
    )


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
    if len(k) and len(k_cache):
        plan, named = _resolve(key, k.device, buffers)
        write_cache(plan, named, k, v, k_cache, v_cache, slots)


def _linear_like(x: Tensor, buffers: list[Tensor], key: str) -> Tensor:
    return x.new_empty((x.shape[0], parse_key(key)[0].n))


def _like_first(first: Tensor, *rest: Any) -> Tensor:
    return first.new_empty(first.shape)


# `torch.compile` traces the backward pass even if it never runs, so the error has to be an op.
@torch.library.custom_op("glowplug::no_backward", mutates_args=())
def _no_backward(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(_NO_BACKWARD)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.wanted = [
        (list(x.shape), x.dtype) if isinstance(x, Tensor) and x.requires_grad else None
        for x in inputs
    ]
    ctx.nothing = [[None] * len(x) if isinstance(x, list) and x else None for x in inputs]


def _refuse_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    pairs = zip(ctx.wanted, ctx.nothing, strict=True)
    return tuple(_no_backward(grad, *wanted) if wanted else nothing for wanted, nothing in pairs)


linear.register_fake(_linear_like)
moe.register_fake(_like_first)
attention.register_fake(_like_first)
write_kv.register_fake(lambda *arguments: None)
_no_backward.register_fake(lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype))
for _op in (linear, moe, attention):
    _op.register_autograd(_refuse_gradients, setup_context=_note_inputs)


class InferenceOnly(torch.autograd.Function):
    """Runs a plan eagerly on inputs that require gradients, leaving a backward that raises."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(_NO_BACKWARD)
