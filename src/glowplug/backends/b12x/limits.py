"""Which specs b12x can run. Its own checks let through sizes that it would get wrong."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from glowplug._util.checks import dtype_name
from glowplug.backends.base import Refusal
from glowplug.formats import get_format
from glowplug.ops import AttentionSpec, GemmSpec, LatentAttentionSpec, MoeSpec, Spec
from glowplug.ops.spec import WeightedSpec


class _Multiples(NamedTuple):
    """What a weight's N and K must be multiples of. b12x would pad a copy of any other weight."""

    n: int
    k: int


# The formats that GEMM takes with quantized activations.
_QUANTIZED_MULTIPLES = {
    "fp8_tensor": _Multiples(n=8, k=128),
    "fp8_block": _Multiples(n=128, k=128),
    "mxfp8": _Multiples(n=8, k=128),
    "mxfp4": _Multiples(n=8, k=256),
    "nvfp4": _Multiples(n=8, k=128),
}
# The formats that it also takes with 16-bit activations.
A16_MULTIPLES = {
    "mxfp8": _Multiples(n=8, k=128),
    "nvfp4": _Multiples(n=8, k=32),
}

_MOE_FORMATS = ("nvfp4", "mxfp4")
_HIDDEN_SIZE_MULTIPLE = 128
_INTERMEDIATE_SIZE_MULTIPLE = 64
# A larger top-k is outside the range in which b12x's routing is known to be used.
_MAX_TOP_K = 16
# b12x's name for an activation function, by our name and whether it is gated.
ACT_FNS = {
    ("silu", True): "silu",
    ("clamped_silu", True): "silu",
    ("swigluoai", True): "swigluoai_uninterleave",
    ("relu2", False): "relu2",
}

_HEAD_DIMS = (128, 192, 256)
_PAGE_SIZES = (64, 128)
# The sizes of the latent and of the RoPE key. b12x also has 1024, which our cache write lacks.
_LATENT_SIZES = (512, 64)
_LATENT_PAGE_MULTIPLE = 16


def check_limits(spec: Spec) -> None:
    """Raise `Refusal` unless b12x can run `spec`. b12x need not be installed."""
    if isinstance(spec, GemmSpec):
        _check_gemm(spec)
    elif isinstance(spec, MoeSpec):
        _check_moe(spec)
    elif isinstance(spec, AttentionSpec):
        _check_attention(spec)
    elif isinstance(spec, LatentAttentionSpec):
        _check_latent_attention(spec)
    else:
        raise Refusal(f"b12x has no {spec.op} kernel")


def no_kernel_for(spec: WeightedSpec) -> Refusal:
    """Return the refusal of a weight format that b12x does not take."""
    return Refusal(f"b12x has no {spec.op} kernel for {spec.format}")


def _require_dtype(spec: Spec, *dtypes: torch.dtype, condition: str = "") -> None:
    if spec.dtype not in dtypes:
        names = " or ".join(dtype_name(dtype) for dtype in dtypes)
        raise Refusal(f"b12x needs {names}{condition}; the dtype is {dtype_name(spec.dtype)}")


def _require_multiple(name: str, size: int, multiple: int) -> None:
    if size % multiple != 0:
        raise Refusal(f"b12x needs {name} to be a multiple of {multiple}; it is {size}")


def _check_weights(spec: WeightedSpec, formats: Collection[str]) -> None:
    if spec.format not in formats:
        raise no_kernel_for(spec)
    if spec.row_scales:
        raise Refusal("b12x needs one scale per 128 x 128 block; these differ by row")
    if spec.mixed_scales:
        raise Refusal("b12x needs one global scale per matrix; the parts' global scales differ")
    quantizes_activations = spec.why_16_bit is None
    needs_input_scale = quantizes_activations and get_format(spec.format).has_global_scale
    if needs_input_scale and not spec.calibrated:
        raise Refusal("b12x needs a stored input scale to quantize activations; there is none")


def _check_gemm(spec: GemmSpec) -> None:
    _check_weights(spec, _QUANTIZED_MULTIPLES)
    _require_dtype(spec, torch.bfloat16, torch.float16)
    if spec.why_16_bit is None:
        multiples = _QUANTIZED_MULTIPLES[spec.format]
    elif spec.format in A16_MULTIPLES:
        _require_dtype(spec, torch.bfloat16, condition=" for 16-bit activations")
        multiples = A16_MULTIPLES[spec.format]
    else:
        raise Refusal(f"b12x needs quantized activations for {spec.format}; {spec.why_16_bit}")
    _require_multiple("K", spec.k, multiples.k)
    _require_multiple("N", spec.n, multiples.n)


def _check_moe(spec: MoeSpec) -> None:
    _check_weights(spec, _MOE_FORMATS)
    # b12x accepts float16, but its kernel for a few tokens reads that as bfloat16.
    _require_dtype(spec, torch.bfloat16)
    if spec.format == "mxfp4" and spec.always_quantizes:
        raise Refusal("b12x has no moe kernel for mxfp4 activations")
    if spec.bias:
        raise Refusal("b12x takes no expert biases")
    if (spec.act_fn, spec.gated) not in ACT_FNS:
        gating = "gated" if spec.gated else "ungated"
        raise Refusal(f"b12x has no {gating} {spec.act_fn}")
    _require_multiple("hidden_size", spec.hidden_size, _HIDDEN_SIZE_MULTIPLE)
    _require_multiple("intermediate_size", spec.intermediate_size, _INTERMEDIATE_SIZE_MULTIPLE)
    max_top_k = min(_MAX_TOP_K, spec.num_experts)
    if spec.top_k > max_top_k:
        raise Refusal(f"b12x needs top_k to be at most {max_top_k}; it is {spec.top_k}")


def _check_attention(spec: AttentionSpec) -> None:
    _require_dtype(spec, torch.bfloat16)
    assert spec.kv_dtype is not None
    if spec.kv_dtype != torch.bfloat16 and not spec.fp8_cache:
        raise Refusal(f"b12x needs a bfloat16 or FP8 cache; it is {dtype_name(spec.kv_dtype)}")
    if spec.head_dim not in _HEAD_DIMS:
        raise Refusal(f"b12x needs a head size of 128, 192 or 256; it is {spec.head_dim}")
    if spec.page_size not in _PAGE_SIZES:
        raise Refusal(f"b12x needs a page size of 64 or 128; it is {spec.page_size}")
    if not math.isclose(spec.softmax_scale, spec.head_dim**-0.5, rel_tol=1e-6):
        raise Refusal(f"b12x fixes the softmax scale at head_dim ** -0.5; it is {spec.scale:g}")
    if spec.head_dim == 192 and spec.page_size == 128:
        raise Refusal("b12x needs a page size of 64 for heads of 192; it is 128")
    if spec.softcap is not None:
        raise Refusal("b12x has no soft-capping")


def _check_latent_attention(spec: LatentAttentionSpec) -> None:
    _require_dtype(spec, torch.bfloat16)
    assert spec.kv_dtype is not None
    if spec.fp8_cache:
        raise Refusal(
            "b12x reads an FP8 latent cache only with FP8 queries, which need a stored scale; "
            "there is none"
        )
    if spec.kv_dtype != torch.bfloat16:
        raise Refusal(f"b12x needs a bfloat16 latent cache; it is {dtype_name(spec.kv_dtype)}")
    if (spec.latent_dim, spec.rope_dim) != _LATENT_SIZES:
        raise Refusal(
            "b12x needs a latent of 512 and a RoPE key of 64; "
            f"they are {spec.latent_dim} and {spec.rope_dim}"
        )
    _require_multiple("page_size", spec.page_size, _LATENT_PAGE_MULTIPLE)
