"""What b12x takes. Its own checks let through sizes that it would get wrong."""

import math

import torch

from glowplug._util.checks import dtype_name
from glowplug.backends.base import Refusal
from glowplug.formats import get_format
from glowplug.ops import AttentionSpec, GemmSpec, MoeSpec, Spec
from glowplug.ops.spec import WeightedSpec

HEAD_DIMS = (128, 192, 256)
PAGE_SIZES = (64, 128)
# With more, b12x's routing leaves the range that its users run.
MAX_TOP_K = 16
# An activation and whether it is gated -> b12x's name for it.
ACT_FNS = {
    ("silu", True): "silu",
    ("swigluoai", True): "swigluoai_uninterleave",
    ("relu2", False): "relu2",
}
# The multiples of N and K with quantized activations. b12x would pad a copy of other weights.
_GEMM_MULTIPLES = {
    "fp8_tensor": (8, 128),
    "fp8_block": (128, 128),
    "mxfp8": (8, 128),
    "mxfp4": (8, 256),
    "nvfp4": (8, 128),
}
# The formats that also take 16-bit activations, and the multiple of K for those.
DECODED_FORMATS = {"mxfp8": 128, "nvfp4": 32}


def check_limits(spec: Spec) -> None:
    """Raise `Refusal` unless b12x can run `spec`. This needs no b12x."""
    if isinstance(spec, GemmSpec):
        _check_gemm(spec)
    elif isinstance(spec, MoeSpec):
        _check_moe(spec)
    elif isinstance(spec, AttentionSpec):
        _check_attention(spec)


def _need_dtype(spec: Spec, *dtypes: torch.dtype, when: str = "") -> None:
    if spec.dtype not in dtypes:
        names = " or ".join(map(dtype_name, dtypes))
        raise Refusal(f"b12x needs {names}{when}; the dtype is {dtype_name(spec.dtype)}")


def _need_multiples(spec: Spec, **multiples: int) -> None:
    for name, multiple in multiples.items():
        if (size := getattr(spec, name)) % multiple:
            shown = name.upper() if len(name) == 1 else name
            raise Refusal(f"b12x needs {shown} to be a multiple of {multiple}; it is {size}")


def _check_weights(spec: WeightedSpec, *formats: str) -> None:
    if spec.format not in formats:
        raise Refusal(f"b12x has no {spec.op} kernel for {spec.format}")
    if spec.row_scales:
        raise Refusal("b12x needs one scale per 128 x 128 block; these differ by row")
    if spec.mixed_scales:
        raise Refusal("b12x needs one global scale per matrix; the parts' global scales differ")
    form = get_format(spec.format)
    if form.has_global_scale and spec.why_16_bit is None and not spec.calibrated:
        raise Refusal("b12x needs a stored input scale to quantize activations; there is none")


def _check_gemm(spec: GemmSpec) -> None:
    _check_weights(spec, *_GEMM_MULTIPLES)
    _need_dtype(spec, torch.bfloat16, torch.float16)
    if spec.why_16_bit is None:
        n, k = _GEMM_MULTIPLES[spec.format]
    elif spec.format in DECODED_FORMATS:
        _need_dtype(spec, torch.bfloat16, when=" for 16-bit activations")
        n, k = 8, DECODED_FORMATS[spec.format]
    else:
        raise Refusal(f"b12x needs quantized activations for {spec.format}; {spec.why_16_bit}")
    _need_multiples(spec, k=k, n=n)


def _check_moe(spec: MoeSpec) -> None:
    _check_weights(spec, "nvfp4", "mxfp4")
    # It accepts float16, but its kernel for a few tokens reads that as bfloat16.
    _need_dtype(spec, torch.bfloat16)
    if spec.format == "mxfp4" and spec.always_quantizes:
        raise Refusal("b12x has no moe kernel for mxfp4 activations")
    if spec.bias:
        raise Refusal("b12x takes no expert biases")
    if (spec.act_fn, spec.gated) not in ACT_FNS:
        raise Refusal(f"b12x has no {'gated' if spec.gated else 'ungated'} {spec.act_fn}")
    _need_multiples(spec, hidden_size=128, intermediate_size=64)
    if spec.top_k > (most := min(MAX_TOP_K, spec.num_experts)):
        raise Refusal(f"b12x needs top_k to be at most {most}; it is {spec.top_k}")


def _check_attention(spec: AttentionSpec) -> None:
    _need_dtype(spec, torch.bfloat16)
    assert spec.kv_dtype is not None
    if spec.kv_dtype != torch.bfloat16 and not spec.fp8_cache:
        raise Refusal(f"b12x needs a bfloat16 or FP8 cache; it is {dtype_name(spec.kv_dtype)}")
    if spec.head_dim not in HEAD_DIMS:
        raise Refusal(f"b12x needs a head size of 128, 192 or 256; it is {spec.head_dim}")
    if spec.page_size not in PAGE_SIZES:
        raise Refusal(f"b12x needs a page size of 64 or 128; it is {spec.page_size}")
    if not math.isclose(spec.softmax_scale, spec.head_dim**-0.5, rel_tol=1e-6):
        raise Refusal(f"b12x fixes the softmax scale at head_dim ** -0.5; it is {spec.scale:g}")
    if (spec.head_dim, spec.page_size) == (192, 128):
        raise Refusal("b12x needs a page size of 64 for heads of 192; it is 128")
    if spec.softcap is not None:
        raise Refusal("b12x has no soft-capping")
