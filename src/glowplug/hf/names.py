"""Checkpoints' names for modules that transformers has since renamed."""

import re
from dataclasses import dataclass
from typing import Any

# A pattern, what replaces it, and the text in a module's path that shows a model to be renamed.
_RENAMES = (
    (
        r"\.block_sparse_moe\.input_linear\.",
        ".block_sparse_moe.experts.gate_up_proj.",
        "block_sparse_moe.experts",
    ),
    (
        r"\.block_sparse_moe\.output_linear\.",
        ".block_sparse_moe.experts.down_proj.",
        "block_sparse_moe.experts",
    ),
    (
        r"\.block_sparse_moe\.router\.layer\.",
        ".block_sparse_moe.router.",
        "block_sparse_moe.experts",
    ),
    (r"\.block_sparse_moe\.", ".mlp.", "mlp.experts"),
    (r"^language_model\.model\.", "model.language_model.", "model.language_model"),
    (r"^language_model\.lm_head\.", "lm_head.", "model.language_model"),
    (r"^(vision_tower|multi_modal_projector)\.", r"model.\1.", "model.language_model"),
)
_TOWERS = r"^(model\.)?(visual|vision_model|vision_tower|audio_tower|multi_modal_projector)\."


@dataclass(frozen=True)
class Renamer:
    """The `rename` of a `WeightManager`. `skipped` match names, unless they are its `own`."""

    renames: tuple[tuple[str, str], ...]
    skipped: tuple[str, ...]
    own: frozenset[str]

    @classmethod
    def of(cls, model: Any) -> "Renamer":
        paths = "\n".join(path for path, _ in model.named_modules())
        renames = tuple((old, new) for old, new, sign in _RENAMES if sign in paths)
        skipped = tuple(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
        if "\nmodel.layers\n" in paths:
            # It may be the text decoder of a multimodal checkpoint.
            renames += ((r"^model\.language_model\.", "model."), (r"^language_model\.", ""))
            skipped += (_TOWERS,)
        return cls(renames, skipped, frozenset(name for name, _ in model.named_parameters()))

    def __call__(self, name: str) -> str | None:
        if name not in self.own and any(re.search(pattern, name) for pattern in self.skipped):
            return None
        for old, new in self.renames:
            name = re.sub(old, new, name)
        return name
