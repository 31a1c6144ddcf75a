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


@dataclass(frozen=True)
class Renamer:
    """The `rename` of a model's `WeightManager`. `skipped` are the model's own regexes."""

    renames: tuple[tuple[str, str], ...]
    skipped: tuple[str, ...]

    @classmethod
    def of(cls, model: Any) -> "Renamer":
        paths = "\n".join(path for path, _ in model.named_modules())
        renames = tuple((old, new) for old, new, sign in _RENAMES if sign in paths)
        return cls(renames, tuple(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()))

    def __call__(self, name: str) -> str | None:
        if any(re.search(pattern, name) for pattern in self.skipped):
            return None
        for old, new in self.renames:
            name = re.sub(old, new, name)
        return name
