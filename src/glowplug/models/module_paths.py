"""Where a config's layers are in the model that transformers builds, which is what `ignore` sees.

The readers of configs know a layer by its name in checkpoints, which transformers may change.
"""

from dataclasses import replace

from glowplug.models.block import Block, BlockLayer

_BLOCKS_PATHS = ("model.layers",)
# A wrapped decoder's place depends on the wrapper's class, and the decoder may be loaded alone.
_WRAPPED_BLOCKS_PATHS = (
    "model.layers",
    "model.language_model.layers",
    "model.text_model.layers",
    "language_model.model.layers",
)
# By `model_type`, the parts of a path that transformers calls otherwise than checkpoints do.
_RENAMED_PARTS = {
    "mixtral": {"block_sparse_moe": "mlp"},
    "minimax_m2": {"block_sparse_moe": "mlp"},
    "deepseek_v4": {"ffn": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"},
}


def add_module_paths(block: Block, model_type: str, *, is_wrapped: bool) -> None:
    """Fill in `Shape.paths` for the layers of one of the decoder's blocks."""
    blocks_paths = _WRAPPED_BLOCKS_PATHS if is_wrapped else _BLOCKS_PATHS
    renamed = _RENAMED_PARTS.get(model_type, {})
    for position, layer in enumerate(block.layers):
        if layer.modules and not layer.modules[0].startswith(f"{block.prefix}."):
            # It is only listed with this block, and belongs to the decoder.
            paths = [f"{each.removesuffix('.layers')}.{layer.shape.name}" for each in blocks_paths]
        else:
            inner = ".".join(renamed.get(part, part) for part in _path_in_block(layer, block))
            paths = [f"{each}.{block.index}.{inner}" for each in blocks_paths]
        block.layers[position] = replace(layer, shape=replace(layer.shape, paths=tuple(paths)))


def _path_in_block(layer: BlockLayer, block: Block) -> list[str]:
    if not layer.modules:
        # Attention has no weight. Its module holds the projections, which come first in a block.
        return _path_in_block(block.layers[0], block)[:-1]
    parts = layer.modules[0].removeprefix(f"{block.prefix}.").split(".")
    if layer.shape.op == "moe":
        # One module holds all experts. Granite's older checkpoints have no name for it.
        parent = parts[: parts.index("experts")] if "experts" in parts else parts[:-1]
        return [*parent, "experts"]
    if parts[0] == "attn":
        # DeepSeek's own names. The shape has transformers'.
        return ["self_attn", layer.shape.name]
    # Granite's older checkpoints have the router's weight in a module of its own.
    return parts[:-1] if parts[-2:] == ["router", "layer"] else parts
