"""Which of b12x's modes runs a spec, and with which options."""

from dataclasses import replace
from typing import Any, NamedTuple

from glowplug.backends.b12x.limits import no_kernel_for
from glowplug.backends.b12x.moe_details import layouts
from glowplug.backends.base import Route
from glowplug.ops import MoeSpec

# b12x's packed forms of MXFP4, and its kernels that store the activation, work in tiles this wide.
_INTERMEDIATE_TILE = 128
_A8_HIDDEN_SIZE_MULTIPLE = 256
# b12x's kernel for a few tokens in its MXFP8 mode, which leaves activations in 16 bits.
_A8_DECODE_MAX_TOKENS = 4
_A8_DECODE_HIDDEN_SIZE_MULTIPLE = 512
# Up to this many routes, which are tokens times top-k, b12x does not group them by expert.
MAX_UNGROUPED_ROUTES = 32
_SMALLEST_TILE_ROWS = 16
_LARGEST_TILE_ROWS = 128
# b12x calls both of these "silu".
_SILUS = ("silu", "clamped_silu")


class Recipe(NamedTuple):
    """b12x's settings for one weight format and one kind of activations.

    Attributes:
        quant_mode: b12x's name for the kind of product.
        source_format: Its name for the weights' format.
        layout: How a layer stores them.
        w4a16_layout: "source_native" makes the 16-bit kernels read values that are not packed.
        tolerance: A row's allowed relative error from the reference, if not the usual one.
    """

    quant_mode: str
    source_format: str
    layout: layouts.ExpertLayout
    w4a16_layout: str | None = None
    tolerance: float | None = None


# b12x's quantizers break ties the other way, and the down projection spreads the difference: its
# own CPU references are up to 0.14 from ours. Swapping gate and up gives more than 0.5.
NVFP4 = Recipe("nvfp4", "modelopt_nvfp4", layouts.Nvfp4Layout(), tolerance=0.3)
NVFP4_A16 = Recipe("w4a16", "modelopt_nvfp4", layouts.Nvfp4A16Layout())
MXFP4_A16 = Recipe("w4a16", "fp4_e8m0_k32", layouts.Mxfp4A16Layout())
MXFP4_NATIVE = Recipe("w4a16", "fp4_e8m0_k32", layouts.Mxfp4NativeLayout(), "source_native")
# b12x need not round an activation to 16 bits before it quantizes it. So a few values land one step
# of MXFP8 from the reference's, which is up to 1/8 of a value that may dominate its row.
MXFP4_A8 = Recipe("w4a8_mx", "fp4_e8m0_k32", layouts.Mxfp4A8Layout(), tolerance=0.15)


def choose_recipe(spec: MoeSpec) -> Recipe:
    """Return the recipe for `spec`, or raise `Refusal` if b12x has none for its format."""
    if spec.format == "nvfp4":
        return NVFP4 if spec.why_16_bit is None else NVFP4_A16
    if spec.format != "mxfp4" or spec.always_quantizes:
        raise no_kernel_for(spec)
    if spec.intermediate_size % _INTERMEDIATE_TILE != 0:
        # b12x has no packed 16-bit form for these, and an MXFP8 mode only within its sessions.
        return MXFP4_NATIVE
    has_a8_kernel = spec.act_fn in _SILUS and spec.hidden_size % _A8_HIDDEN_SIZE_MULTIPLE == 0
    return MXFP4_A8 if spec.allows_mxfp8_activations and has_a8_kernel else MXFP4_A16


def _a8_decode_tokens(spec: MoeSpec) -> int:
    """Return up to how many tokens the MXFP8 mode uses its kernel for 16-bit activations."""
    # b12x would pick that kernel for a clamped SiLU too, although it does not clamp.
    fits = spec.act_fn == "silu" and spec.hidden_size % _A8_DECODE_HIDDEN_SIZE_MULTIPLE == 0
    return _A8_DECODE_MAX_TOKENS if fits else 0


def list_routes(recipe: Recipe, spec: MoeSpec) -> tuple[Route, ...]:
    a16_method = "fused, weights decoded in registers"
    if recipe.quant_mode == "w4a16":
        return (Route(1, None, "a16", a16_method),)
    if recipe is NVFP4:
        return (Route(1, None, "quantized", "fused, block-scaled FP4 MMA", product="nvfp4"),)
    decode_tokens = _a8_decode_tokens(spec)
    a8_method = "fused, MXFP8 activations, block-scaled FP8 x FP4 MMA"
    a8_route = Route(decode_tokens + 1, None, "quantized", a8_method, product="mxfp8")
    if decode_tokens == 0:
        return (a8_route,)
    return Route(1, decode_tokens, "a16", a16_method), a8_route


def adjust_config(config: Any, recipe: Recipe, spec: MoeSpec, tokens: int) -> Any:
    """Return the `MoeDecodeConfig` for a bucket of `tokens`, given b12x's default."""
    if recipe is NVFP4 and config.backend == "dynamic":
        # b12x's default cannot know that all experts share one input scale. With that, it quantizes
        # a token once, and for large tiles stores the activation between two faster kernels.
        materializes = (
            config.dynamic_tile_m == _LARGEST_TILE_ROWS
            and spec.act_fn in _SILUS
            and spec.intermediate_size % _INTERMEDIATE_TILE == 0
        )
        return replace(config, nvfp4_share_input=True, nvfp4_materialize_intermediate=materializes)
    if recipe is MXFP4_A8:
        # Here the kernel decides whether activations are quantized, so it must follow the routes.
        if tokens <= _a8_decode_tokens(spec):
            return replace(config, backend="micro", dynamic_tile_m=None, dynamic_route_mode=None)
        if config.backend == "micro":
            is_ungrouped = tokens * spec.top_k <= MAX_UNGROUPED_ROUTES
            return replace(
                config,
                backend="dynamic",
                dynamic_tile_m=_SMALLEST_TILE_ROWS,
                dynamic_route_mode="direct" if is_ungrouped else "grouped",
            )
    return config
