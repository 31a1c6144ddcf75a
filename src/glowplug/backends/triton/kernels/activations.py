"""The activation functions of an MLP."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, limit: tl.tensor, ACT_FN: tl.constexpr) -> tl.tensor:
    """Apply the function that ACT_FN names to float32 `x`. Only the clamped ones read `limit`.

    Each function keeps NaN, and maps zero to zero, which the padded columns rely on.
    """
    if ACT_FN == "silu":
        factor = tl.sigmoid(x)
    elif ACT_FN == "clamped_silu":
        x = tl.where(x > limit, limit, x)
        factor = tl.sigmoid(x)
    elif ACT_FN == "gelu":
        SQRT_HALF: tl.constexpr = 0.7071067811865476
        factor = 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
    elif ACT_FN == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2 * y), and y is sqrt(2 / pi) * (x + 0.044715 * x**3).
        LINEAR: tl.constexpr = 1.5957691216057308
        CUBIC: tl.constexpr = 0.07135481627260025
        factor = tl.sigmoid(x * (LINEAR + CUBIC * x * x))
    elif ACT_FN == "relu2":
        factor = tl.maximum(x, 0.0)
    elif ACT_FN == "swigluoai":
        ALPHA: tl.constexpr = 1.702
        x = tl.where(x > limit, limit, x)
        factor = tl.sigmoid(ALPHA * x)
    else:
        tl.static_assert(False, "ACT_FN names no activation function")
    return x * factor
