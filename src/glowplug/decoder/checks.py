"""Checks of a `DecoderBlock`'s modules and inputs. Its kernels check nothing themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from glowplug._util.checks import check_count, check_tensor
from glowplug.layers.batch_checks import check_sequences, check_slots
from glowplug.layers.lookahead import check_lookahead
from glowplug.layers.weight_stand_in import WeightStandIn
from glowplug.ops.block import Batch, BlockSpec, Residual, Rotation, SplitBranch


def check_type(name: str, value: Any, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, got {type(value).__name__}")


def check_all_types(name: str, values: Any, expected: type) -> None:
    if not isinstance(values, Sequence | nn.ModuleList):
        raise TypeError(f"{name} must be a list of layers, got {type(values).__name__}")
    for value in values:
        check_type(f"each of {name}", value, expected)


def check_norms_and_router(block: Any, spec: BlockSpec) -> None:
    features = spec.features
    row, head = (spec.hidden_size,), (spec.attention.head_dim,)
    router_shape = spec.num_routed_experts, spec.hidden_size
    check_weight("attention_norm", block.attention_norm, row)
    check_weight("mlp_norm", block.mlp_norm, row)
    for name, shape, feature, has_feature in (
        ("q_norm", head, "qk_norm", features.qk_norm),
        ("k_norm", head, "qk_norm", features.qk_norm),
        ("attention_post_norm", row, "post_norms", features.post_norms),
        ("mlp_post_norm", row, "post_norms", features.post_norms),
        ("stream_scale", (1,), "scales_stream", features.scales_stream),
        ("router", router_shape, "moe", spec.moe is not None),
    ):
        module = getattr(block, name)
        _check_given_only_with(name, module, feature, has_feature)
        if module is not None:
            check_weight(name, module, shape)
    bias = getattr(block.router, "bias", None)
    if bias is not None and bias.shape != router_shape[:1]:
        raise ValueError(f"the router's bias must be [{router_shape[0]}], got {list(bias.shape)}")


def _check_given_only_with(name: str, module: Any, feature: str, has_feature: bool) -> None:
    if has_feature and module is None:
        raise ValueError(f"a block with {feature} needs {name}")
    if module is not None and not has_feature:
        raise ValueError(f"{name} applies only with {feature}")


def check_weight(name: str, module: Any, shape: tuple[int, ...]) -> None:
    """Check a norm or a router, which is a module with a `weight` of this shape."""
    weight = getattr(module, "weight", None)
    if not isinstance(module, nn.Module) or not isinstance(weight, Tensor):
        raise TypeError(f"{name} must be a module with a weight, got {type(module).__name__}")
    if isinstance(weight, WeightStandIn):
        raise TypeError(f"{name} must be a module with a dense weight, got a Glowplug Linear")
    if weight.shape != shape:
        raise ValueError(f"the weight of {name} must be {list(shape)}, got {list(weight.shape)}")


def check_residual(spec: BlockSpec, device: torch.device, residual: Residual) -> int:
    """Return its number of tokens."""
    check_type("residual", residual, Residual)
    hidden, pending = residual
    check_tensor("residual.hidden", hidden, ("tokens", spec.hidden_size), (spec.dtype,), device)
    if pending is not None:
        dtypes = spec.dtype, torch.float32
        check_tensor("residual.pending", pending.parts, ("parts", *hidden.shape), dtypes, device)
        if pending.norm is not None:
            weight, row = pending.norm.weight, (spec.hidden_size,)
            check_tensor("residual.pending.norm", weight, row, (spec.dtype,), device)
        if pending.stream_scale is not None:
            name = "residual.pending.stream_scale"
            check_tensor(name, pending.stream_scale, (1,), (spec.dtype,), device)
    if isinstance(pending, SplitBranch):
        chunk = pending.split.chunk
        check_tensor("residual.hidden", hidden, (chunk, spec.hidden_size), (spec.dtype,), device)
        return pending.split.tokens
    return hidden.shape[0]


def check_batch(spec: BlockSpec, device: torch.device, num_tokens: int, batch: Batch) -> None:
    check_type("batch", batch, Batch)
    check_slots(batch.slots, num_tokens, device)
    check_sequences(batch.page_table, batch.seq_lens, batch.cu_seqlens_q, device)
    check_count("max_query_len", batch.max_query_len, minimum=min(num_tokens, 1))
    if batch.lookahead is not None:
        check_lookahead(spec.attention, batch.lookahead, num_tokens, device)


def check_rotation(
    spec: BlockSpec, device: torch.device, num_tokens: int, rotation: Rotation | None
) -> None:
    num_pairs = spec.features.rotated_dim(spec.attention.head_dim) // 2
    if num_pairs == 0:
        if rotation is not None:
            raise ValueError('a block with rope="none" takes no rotation')
        return
    if not isinstance(rotation, Rotation):
        raise TypeError(f"a block with RoPE needs a Rotation, got {type(rotation).__name__}")
    check_tensor("cos", rotation.cos, (num_tokens, num_pairs), (spec.dtype,), device)
    check_tensor("sin", rotation.sin, (num_tokens, num_pairs), (spec.dtype,), device)
