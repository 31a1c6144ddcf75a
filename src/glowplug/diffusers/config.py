"""`GlowplugConfig`, and its form in a saved `config.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Self

import torch
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from glowplug._util.checks import check_flag
from glowplug._util.schema import convert
from glowplug.conversion.planner import check_formats
from glowplug.models.shapes import Settings
from glowplug.selection import BackendChoice, check_backend_choice

# Of the `quantization_config` that `save_pretrained` writes.
SAVED_VERSION = 1


class Method(StrEnum):
    """diffusers reads `quant_method.value`."""

    GLOWPLUG = "glowplug"


@dataclass(frozen=True)
class LayerKind:
    """What a saved layer's state dict does not tell about it."""

    format: str
    method: str = "max"
    calibrated: bool = False
    weight_only: bool = False
    row_scales: bool = False
    group_size: int | None = None
    zero_points: bool = False
    act_order: bool = False


@dataclass(frozen=True)
class _SavedGroup:
    kind: LayerKind
    paths: list[str]


@dataclass(frozen=True)
class _SavedConfig:
    groups: list[_SavedGroup]
    activations: str = "auto"


class GlowplugConfig(QuantizationConfigMixin):
    """The `quantization_config` that puts a diffusers model's linear layers on Glowplug.

    A dense checkpoint is quantized a layer at a time, and a quantized one stays packed. The model
    gets a `glowplug_report`, as from `glowplug.convert`.

    Args:
        quantize: The format for the layers of a dense model's repeated blocks, such as `"nvfp4"`.
            A dict from glob patterns to formats may name any layer, and the first pattern that
            matches counts. By default nothing is quantized.
        ignore: Glob patterns of the modules that stay dense.
        method: How scales are chosen: `"max"` or `"search"`.
        backend: `"auto"`, the name of the one back end to use, or a list of names in order of
            preference.
        activations: Whether the layers quantize their inputs, as for `Linear`.
        strict: Raise for a layer that would stay dense against the request, or would run on a slow
            back end on a GPU.
        kv_dtype, page_size, cache_tokens, fuse, quantize_head, pdl: No effect here.
            They are for language models: with `quant_backend="glowplug"`, a pipeline gives the
            same arguments to this class and to `glowplug.hf.GlowplugConfig`.
        batch_invariant: It is for language models too, and must be False.
        quant_method: The name under which diffusers knows Glowplug.

    Raises:
        TypeError, ValueError: An argument has a wrong type or value.
    """

    def __init__(
        self,
        quantize: str | Mapping[str, str | None] | None = None,
        *,
        ignore: Sequence[str] | str | None = None,
        method: str = "max",
        backend: BackendChoice = "auto",
        activations: str = "auto",
        strict: bool = False,
        kv_dtype: torch.dtype | str | None = None,
        page_size: int = 64,
        cache_tokens: int | None = None,
        fuse: bool = True,
        quantize_head: str | None = None,
        pdl: str | bool = "auto",
        batch_invariant: bool = False,
        quant_method: str = "glowplug",
    ) -> None:
        if check_flag("batch_invariant", batch_invariant):
            raise ValueError("batch_invariant needs paged attention, which diffusers lacks")
        settings = Settings(activations=activations, method=method, ignore=ignore)  # type: ignore[arg-type]
        self.quant_method = Method(quant_method)  # type: ignore[assignment]
        self.quantize: str | dict[str, str | None] | None = None
        if quantize is not None:
            formats = check_formats("quantize", quantize)
            self.quantize = formats["*"] if isinstance(quantize, str) else formats
        self.ignore = settings.ignore
        self.method = settings.method
        self.backend = check_backend_choice(backend)
        self.activations = settings.activations
        self.strict = check_flag("strict", strict)
        # The checkpoint's own `quantization_config`, if another tool has written it.
        self.foreign_config: Mapping[str, Any] | None = None
        # By path, the layers of a checkpoint that `save_pretrained` has written.
        self.saved_layers: dict[str, LayerKind] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GlowplugConfig) and vars(self) == vars(other)

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments, in a form that JSON can hold."""
        return {
            "quant_method": Method.GLOWPLUG.value,
            "quantize": self.quantize,
            "ignore": list(self.ignore),
            "method": self.method,
            "backend": self.backend,
            "activations": self.activations,
            "strict": self.strict,
        }

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    @classmethod
    def from_dict(  # type: ignore[override]
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Self | tuple[Self, dict[str, Any]]:
        """Read the result of `to_dict`, or the `quantization_config` of a saved model."""
        config = cls._from_saved(config_dict) if "version" in config_dict else cls(**config_dict)
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    @classmethod
    def _from_saved(cls, content: Mapping[str, Any]) -> Self:
        if content["version"] != SAVED_VERSION:
            raise ValueError(
                f"quantization_config has version {content['version']!r:.40}; this release of "
                f"Glowplug reads {SAVED_VERSION}"
            )
        saved = convert("quantization_config", content, _SavedConfig)
        config = cls(activations=saved.activations)
        config.saved_layers = {path: group.kind for group in saved.groups for path in group.paths}
        return config


def describe_saved(layers: Mapping[str, LayerKind], activations: str) -> dict[str, Any]:
    """Return the `quantization_config` for a model that is saved with these layers, by path."""
    groups: dict[LayerKind, _SavedGroup] = {}
    for path, kind in layers.items():
        groups.setdefault(kind, _SavedGroup(kind, [])).paths.append(path)
    saved = _SavedConfig(list(groups.values()), activations)
    content = asdict(saved)
    for group in content["groups"]:
        if group["kind"]["group_size"] is None:
            # Releases without int4 can still read every other format.
            for name in ("group_size", "zero_points", "act_order"):
                del group["kind"][name]
    return {"quant_method": Method.GLOWPLUG.value, "version": SAVED_VERSION, **content}
