"""Every call that our plans make to b12x, and the check that a version has them all.

Versions are told apart by these, because b12x has no version attribute and FlashInfer's copy has no
package record. The check reads signatures, and calls nothing.
"""

import importlib
import inspect
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple


class Call(NamedTuple):
    """One of b12x's functions, classes or methods.

    Attributes:
        path: "module:name" or "module:class.method", where the module is within `b12x`.
        keywords: Those that we pass, separated by spaces. For a dataclass, they include the fields
            that we set with `dataclasses.replace`.
        passes_to: If it takes `**kwargs`, the paths of the private functions that receive them. A
            private name may move. If one is not found, those keywords are left to warmup's check.
    """

    path: str
    keywords: str = ""
    passes_to: tuple[str, ...] = ()


# We call nothing in this module. The versions without it lack the calls that need no session.
_MARKER_MODULE = "preparation"
_ATTENTION_PLAN = "attention.paged.api:B12XPagedAttentionScratchPlan"
_ATTENTION_LAYER = "device kv_dtype num_q_heads num_kv_heads head_dim_qk head_dim_vo page_size"
_ATTENTION_CAPACITY = f"{_ATTENTION_LAYER} q_dtype batch max_cache_page_count window_left"

CALLS = (
    Call(
        "gemm.blockscaled:mm",
        "out_dtype required_mode workspace",
        passes_to=("gemm.blockscaled._ops:linear", "gemm.blockscaled._linear:tensor_fp8_linear"),
    ),
    Call("gemm.blockscaled:mm_block_fp8", "out_dtype"),
    Call("gemm.blockscaled:mm_mxfp4", "out_dtype"),
    Call("gemm.blockscaled:mm_nvfp4", "out_dtype"),
    Call("gemm.blockscaled:pack_weight", "recipe global_scale"),
    Call("attention.paged:decode_graph_capacity", _ATTENTION_CAPACITY),
    Call("attention.paged:extend_graph_capacity", f"{_ATTENTION_CAPACITY} total_q_capacity"),
    Call(
        "attention.paged:Caps",
        f"{_ATTENTION_LAYER} mode dtype max_total_q max_batch max_page_table_width max_work_items "
        "max_partial_rows num_cache_pages use_cuda_graph copy_runtime_metadata",
    ),
    Call("attention.paged:plan"),
    Call("attention.paged:run", "binding"),
    Call(
        f"{_ATTENTION_PLAN}.prepare_decode_graph_replay_state",
        "batch max_page_table_width window_left",
    ),
    Call(
        f"{_ATTENTION_PLAN}.prepare_graph_replay_state",
        "page_table cache_seqlens cu_seqlens_q active_total_q window_left",
    ),
    Call(
        f"{_ATTENTION_PLAN}.bind",
        "scratch q k_cache v_cache output page_table cache_seqlens cu_seqlens_q "
        "attention_sink_bias window_left k_descale v_descale",
    ),
    Call(
        "moe.fused_moe:plan_weights",
        "quant_modes w4a16_layout source_format activation params_dtype num_experts hidden_size "
        "intermediate_size w13_layout",
        passes_to=("moe.fused_moe._impl:plan_b12x_fp4_moe_weights",),
    ),
    Call(
        "moe.fused_moe:prepare_weights",
        "plan params_dtype w1_fp4 w1_blockscale w1_global_scale a1_gscale w2_fp4 w2_blockscale "
        "w2_global_scale a2_gscale immutable_input_scales",
        passes_to=("moe.fused_moe._impl:prepare_b12x_fp4_moe_weights",),
    ),
    Call(
        "moe.fused_moe:Caps",
        "max_tokens num_topk device weight_plan quant_mode core_token_counts route_num_experts "
        "swiglu_limit w4a16_block_size_m decode_config",
    ),
    Call(
        "moe.fused_moe:MoeDecodeConfig",
        "backend dynamic_tile_m dynamic_route_mode nvfp4_share_input "
        "nvfp4_materialize_intermediate",
    ),
    Call("moe.fused_moe:plan"),
    Call(
        "moe.fused_moe:bind",
        "scratch a experts topk_weights topk_ids output route_expert_map",
        passes_to=("moe.fused_moe._impl:TPMoEScratchPlan.bind",),
    ),
    Call("moe.fused_moe:run", "binding"),
    Call("moe.fused_moe.api:TPMoEScratchPlan.scratch_specs"),
)

# A version that lacks one of these still serves the other ops.
LATENT_ATTENTION_CALLS = (
    Call(
        "attention.dense_mla:Caps",
        "device mode kv_dtype num_q_heads page_size max_total_q max_batch max_cache_tokens "
        "max_page_table_width num_cache_pages use_cuda_graph",
    ),
    Call("attention.dense_mla:plan"),
    Call(
        "attention.dense_mla:bind",
        "scratch q kv_cache output page_table cache_seqlens cu_seqlens_q sm_scale",
        passes_to=("attention.dense_mla._scratch:Plan.bind",),
    ),
    Call("attention.dense_mla:run", "binding"),
    Call("preparation:PreparationSession", "device autotune compile_workers"),
    Call("preparation:PreparedCall", "run"),
)


class _NotFound(Exception):
    """The message is the full name of the missing module or attribute."""


def first_missing(calls: Sequence[Call] = CALLS) -> str | None:
    """Name the first module, function or keyword that b12x lacks. Other failures raise.

    b12x imports CUTLASS at the first use of a function. So this also finds out if that fails.
    """
    try:
        _import(_MARKER_MODULE)
        for call in calls:
            keyword = _first_missing_keyword(call)
            if keyword is not None:
                return f"the keyword {keyword} of b12x.{call.path.replace(':', '.')}"
    except _NotFound as missing:
        return str(missing)
    return None


def _first_missing_keyword(call: Call) -> str | None:
    accepted, takes_others = _keywords_of(find(call.path))
    if takes_others:
        try:
            receivers = [_keywords_of(find(path)) for path in call.passes_to]
        except _NotFound:
            return None
        if not receivers or any(passes_them_on for _, passes_them_on in receivers):
            return None
        accepted = accepted.union(*(keywords for keywords, _ in receivers))
    return next((keyword for keyword in call.keywords.split() if keyword not in accepted), None)


def _keywords_of(function: Any) -> tuple[set[str], bool]:
    """Return the keywords that a function names, and whether it has `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    named = {
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    return named, any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def find(path: str) -> Any:
    """Return what a `Call`'s path names."""
    submodule, _, attributes = path.partition(":")
    found: Any = _import(submodule)
    for name in attributes.split("."):
        # Not `hasattr`, which would hide an `AttributeError` from a lazy import.
        if name not in dir(found):
            raise _NotFound(f"b12x.{submodule}.{attributes}")
        found = getattr(found, name)
    return found


def _import(submodule: str) -> ModuleType:
    module_name = f"b12x.{submodule}"
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name == module_name or module_name.startswith(f"{error.name}."):
            raise _NotFound(module_name) from None
        # The module is there, but something that it imports is not.
        raise
