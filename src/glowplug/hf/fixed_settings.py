"""Refuse a change to a setting that is built into the attention's kernels.

transformers reads these at every call, so users may set them on a loaded model. Paged attention,
fused blocks and CUDA graphs were made for the values at load, and would ignore the new ones.
"""

import copy
from typing import Any

from torch import nn

# What transformers builds its masks from.
_CONFIG_FIELDS = (
    "is_causal",
    "use_bidirectional_attention",
    "sliding_window",
    "layer_types",
    "attention_chunk_size",
)
# `hf/attention.py` compares a module's scale and window with its layer's at each call.
_ATTENTION_ATTRIBUTES = ("is_causal", "attn_logit_softcapping")
# Where the decoder keeps the values of its config at load, and an attention module its own.
_RECORD = "glowplug_fixed"


def record_fixed_settings(decoder: Any) -> None:
    """Note the present values on the modules, so that a copy of the model has them too."""
    # Every model obeys `is_causal`, though few configs have it.
    setattr(decoder, _RECORD, {"is_causal": None} | _values_of(decoder.config, _CONFIG_FIELDS))
    for module in decoder.modules():
        if hasattr(module, "paged"):
            setattr(module, _RECORD, _values_of(module, _ATTENTION_ATTRIBUTES))


def _values_of(owner: object, names: tuple[str, ...]) -> dict[str, Any]:
    attributes = vars(owner)
    return {name: copy.copy(attributes[name]) for name in names if name in attributes}


class FixedSettings:
    """Compares a decoder's settings with those that `record_fixed_settings` has noted."""

    def __init__(self, decoder: nn.Module) -> None:
        # Parallel lists, so that `check` loops in C.
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._owners: list[str] = []
        for path, module in decoder.named_modules():
            for name, value in vars(module).get(_RECORD, {}).items():
                self._tables.append(vars(module if path else module.config))
                self._names.append(name)
                self._values.append(value)
                self._owners.append(path or "config")

    def check(self) -> None:
        """Raise `ValueError` if a setting has changed. This runs at every step."""
        current = list(map(dict.get, self._tables, self._names))
        if current == self._values:
            return
        for owner, name, now, then in zip(
            self._owners, self._names, current, self._values, strict=True
        ):
            is_still_causal = name == "is_causal" and now in (None, True)
            if now != then and not is_still_causal:
                raise ValueError(
                    f"{owner}.{name} is {now!r}, but this model's paged attention was built for "
                    f"{then!r}. Set it back, or change it before the model is put on Glowplug"
                )
        self._values = copy.deepcopy(current)
