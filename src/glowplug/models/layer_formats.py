"""Give the layers that were read from a config the formats that its quantization config assigns."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from glowplug.checkpoints.schemes import UNQUANTIZED, Packing, Quantization, Scheme
from glowplug.formats import get_format
from glowplug.formats.int4 import WHOLE_ROWS
from glowplug.models.block import Block, BlockLayer
from glowplug.models.shapes import ModelShapes, Shape, features_unless_incomplete

_SHARED_GATE = "shared_expert_gate"


def with_formats(name: str, blocks: Sequence[Block], quantization: Quantization) -> ModelShapes:
    """Return the model that `blocks` make up. The last of them holds only the head."""
    modules: list[str] = []
    for block in blocks:
        for layer in block.layers:
            modules += layer.modules
    scheme_of_module = dict(zip(modules, quantization.schemes(modules), strict=True))

    model = ModelShapes(name)
    # For each name of a layer, in how many blocks each reason leaves it out.
    refusals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    quantizes_any = False
    for block in blocks:
        shapes = []
        left_out = dict(block.unsupported)
        for layer in block.layers:
            scheme = _layer_scheme(layer, scheme_of_module, quantization)
            if scheme != UNQUANTIZED:
                quantizes_any = True
            if scheme.refusal:
                refusals[layer.shape.name][scheme.refusal] += 1
                left_out[layer.shape.name] = scheme.refusal
            else:
                shapes.append(_with_format(layer, scheme))
            if scheme == UNQUANTIZED and _may_be_quantized_gate(layer, scheme_of_module):
                model.unsupported[_SHARED_GATE] = (
                    "the config does not say whether it is quantized, and it is listed as "
                    "unquantized: if the checkpoint has it quantized, warm up the loaded model too"
                )
        for part, reason in block.unsupported.items():
            refusals[part][reason] += 1
        model.blocks.append((1, shapes))
        model.features.append(features_unless_incomplete(block.features, left_out))

    if quantization.used() and not quantizes_any:
        example = f", such as {modules[0]:.120}" if modules else ""
        model.unsupported["quantization"] = (
            f"the config quantizes none of the modules that were read{example}, so all are listed "
            "as unquantized; if the checkpoint names them otherwise, describe it in a profile"
        )
    _report_refusals(model, refusals)
    return model


def _layer_scheme(
    layer: BlockLayer, scheme_of_module: Mapping[str, Scheme], quantization: Quantization
) -> Scheme:
    schemes = {scheme_of_module[module] for module in layer.modules}
    if not schemes:
        return UNQUANTIZED
    if len(schemes) > 1 and all(scheme.group_size is not None for scheme in schemes):
        schemes = {_scheme_that_holds(schemes)}
    if len(schemes) > 1:
        return Scheme(refusal="the experts of one layer are not all in the same format")
    (scheme,) = schemes
    is_named = layer.modules[0] in quantization.named
    if layer.quantized_only_if_named and not is_named and not scheme.rotated:
        return UNQUANTIZED
    return scheme


def _may_be_quantized_gate(layer: BlockLayer, scheme_of_module: Mapping[str, Scheme]) -> bool:
    """Unlike routers, the gate of a shared expert is an `nn.Linear`, which some exporters take."""
    if not layer.shape.name.endswith(_SHARED_GATE):
        return False
    scheme = scheme_of_module[layer.modules[0]]
    # AWQ and GPTQ pack eight outputs into a word, and a gate has only one.
    can_hold_gate = scheme.packing in (None, Packing.COMPRESSED_TENSORS)
    return scheme != UNQUANTIZED and not scheme.refusal and can_hold_gate


def _scheme_that_holds(schemes: Collection[Scheme]) -> Scheme:
    """int4 experts may differ in their groups. Their layer has the smallest, as when it loads."""
    sizes = {scheme.group_fields["group_size"] for scheme in schemes}
    return Scheme(
        "int4",
        weight_only=True,
        group_size=min(sizes - {WHOLE_ROWS}, default=WHOLE_ROWS),
        zero_points=any(scheme.zero_points for scheme in schemes),
        act_order=any(scheme.act_order for scheme in schemes),
    )


def _with_format(layer: BlockLayer, scheme: Scheme) -> Shape:
    if scheme == UNQUANTIZED:
        return layer.shape
    codec = get_format(scheme.format)
    fields = {
        **layer.shape.fields,
        "format": scheme.format,
        "calibrated": scheme.calibrated,
        "weight_only": scheme.weight_only,
        "mixed_scales": layer.separate_gate_and_up and codec.exported_with_mixed_scales,
        **scheme.group_fields,
    }
    return replace(layer.shape, fields=fields)


def _report_refusals(model: ModelShapes, refusals: Mapping[str, Counter[str]]) -> None:
    """Add the reasons to `model.unsupported`, with counts unless one reason covers every block."""
    supported_somewhere = {shape.name for _, shapes in model.blocks for shape in shapes}
    num_blocks = len(model.blocks) - 1
    for name, counts in refusals.items():
        reasons = list(counts)
        if name in supported_somewhere or len(reasons) > 1:
            reasons = [
                f"{reason} (in {counts[reason]} of the {num_blocks} blocks)" for reason in reasons
            ]
        model.unsupported[name] = "; ".join(reasons)
