"""Map a checkpoint's tensor names to those of a model whose modules transformers has renamed."""

import re
from dataclasses import dataclass
from typing import Self

from torch import nn

# Pairs of a pattern and its replacement, applied in order. Each group applies to a model in which
# some module's path contains the key, since that shows the model to use the new names.
_RENAMES = {
    "block_sparse_moe.experts": (
        (r"\.block_sparse_moe\.input_linear\.", ".block_sparse_moe.experts.gate_up_proj."),
        (r"\.block_sparse_moe\.output_linear\.", ".block_sparse_moe.experts.down_proj."),
        (r"\.block_sparse_moe\.router\.layer\.", ".block_sparse_moe.router."),
    ),
    "mlp.experts": ((r"\.block_sparse_moe\.", ".mlp."),),
    "model.language_model": (
        (r"^language_model\.model\.", "model.language_model."),
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"^(vision_tower|multi_modal_projector)\.", r"model.\1."),
    ),
}
# A text-only model can load the text decoder of a multimodal checkpoint, and skip the rest.
_TEXT_DECODER_RENAMES = ((r"^model\.language_model\.", "model."), (r"^language_model\.", ""))
_OTHER_MEDIA = r"^(model\.)?(visual|vision_model|vision_tower|audio_tower|multi_modal_projector)\."


@dataclass(frozen=True)
class Renamer:
    """The `rename` function that `WeightManager` uses for a transformers model.

    Attributes:
        renames: Pairs of a pattern and its replacement.
        skip_patterns: Patterns of the names that are not loaded.
        parameter_names: The model's own names, which are loaded even if a skip pattern matches.
    """

    renames: tuple[tuple[str, str], ...]
    skip_patterns: tuple[str, ...]
    parameter_names: frozenset[str]

    @classmethod
    def for_model(cls, model: nn.Module) -> Self:
        paths = [path for path, _ in model.named_modules()]
        renames: list[tuple[str, str]] = []
        for path_part, group in _RENAMES.items():
            if any(path_part in path for path in paths):
                renames += group
        skip_patterns = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
        is_text_only = "model.layers" in paths
        if is_text_only:
            renames += _TEXT_DECODER_RENAMES
            skip_patterns.append(_OTHER_MEDIA)
        parameter_names = frozenset(name for name, _ in model.named_parameters())
        return cls(tuple(renames), tuple(skip_patterns), parameter_names)

    def __call__(self, name: str) -> str | None:
        """Return the model's name for a tensor of a checkpoint, or None to skip the tensor."""
        is_own = name in self.parameter_names
        if not is_own and any(re.search(pattern, name) for pattern in self.skip_patterns):
            return None
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name
