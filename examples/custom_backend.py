"""Add a back end of your own, check it, and have layers use it. Needs no GPU.

    python examples/custom_backend.py

The back end multiplies by FP8 weights that have one scale per row, and refuses all else.
"""

import torch

import glowplug as gp
from glowplug.extend import Backend, Plan, Refusal, Route, check_backend


class RowScaledPlan(Plan):
    """Applies the rows' scales to the small product instead of to the large weight."""

    routes = (Route(1, None, activations="a16", method="product first, scales after"),)

    def run(self, buffers, x):
        # These are the fields of the layer's `QuantizedWeight`, as the default layout keeps them.
        values, row_scales = buffers["weight_values"], buffers["weight_global_scale"]
        y = (x.float() @ values.float().T) * row_scales
        if "bias" in buffers:
            y += buffers["bias"]
        return y.to(x.dtype)


class RowScaledBackend(Backend):
    def plan(self, spec, runtime):
        if not isinstance(spec, gp.GemmSpec):
            raise Refusal(f"row-scaled has only a GEMM; the op is {spec.op}")
        if spec.format != "fp8_channel":
            raise Refusal(f"row-scaled needs fp8_channel weights; the format is {spec.format}")
        if spec.activations == "quantized":
            raise Refusal("row-scaled keeps activations in 16 bits; quantized ones were asked for")
        return RowScaledPlan(spec, runtime)


def main():
    gp.register_backend("row-scaled", RowScaledBackend(), before="triton")

    # This raises if any result differs from the float32 reference.
    outcomes = check_backend("row-scaled")
    passed = [outcome for outcome in outcomes if outcome.status == "passed"]
    print(f"check: {len(passed)} cases passed, {len(outcomes) - len(passed)} were refused")

    dense = torch.randn(256, 128)
    layer = gp.Linear(gp.quantize(dense, "fp8_channel"))
    y = layer(torch.randn(4, 128, dtype=torch.bfloat16))
    print(f"fp8_channel runs on {layer.backend}, and gives {list(y.shape)}")

    # A list is an order of preference. Every refusal keeps its reason.
    other = gp.Linear(gp.quantize(dense, "nvfp4"), backend=["row-scaled", "torch"])
    print(f"nvfp4 runs on {other.backend}, since {other.selection.rejected['row-scaled']}")


if __name__ == "__main__":
    main()
