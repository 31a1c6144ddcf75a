"""`GlowplugConfig`: what `from_pretrained` takes to load a model on Glowplug."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from glowplug._util.checks import check_flag, dtype_name
from glowplug.hf.checks import check_cache_tokens, check_pdl_variable
from glowplug.models.shapes import SETTING_NAMES, Settings
from glowplug.selection import BackendChoice, check_backend_choice

QUANT_METHOD = "glowplug"


@register_quantization_config(QUANT_METHOD)
@dataclass(kw_only=True)
class GlowplugConfig(QuantizationConfigMixin):
    """Pass it to `from_pretrained` as `quantization_config`, to load a model on Glowplug.

    A quantized checkpoint stays packed, and a dense one is quantized a layer at a time. Loading
    does not change the config, so it can be used again.

    Attributes:
        quantize: The format for an unquantized checkpoint, such as `"nvfp4"`. The head and routers
            stay as they are. By default nothing is quantized.
        method: How `quantize` and `quantize_head` choose scales: `"max"` or `"search"`.
        ignore: Glob patterns of the modules that stay transformers' own, such as `"*.down_proj"`.
        quantize_head: The format for an unquantized head, such as `"fp8_channel"`. By default it
            stays as it is.
        activations: Whether the layers quantize their inputs, as for `Linear`.
        backend: `"auto"`, the name of the one back end to use, or a list of names in order of
            preference.
        kv_dtype: The dtype of the KV cache. By default FP8 if the checkpoint says so, else the
            model's.
        page_size: The number of tokens in a page of the KV cache.
        cache_tokens: A fixed size for the KV cache of all sequences. By default it grows as needed.
        fuse: Run each decoder block that is known to match as a few fused kernels.
        pdl: Whether decode steps use programmatic dependent launch: `"on"`, `"off"` or `"auto"`.
        strict: Raise `ValueError` if a module is not supported, attention is not paged, or a layer
            on a GPU falls back to a slow back end, now or later. By default these are warnings.
        batch_invariant: Give a token's logits the same bits alone and in any batch, and in prefill,
            chunked prefill or decode, at a cost in speed. It needs the Triton back end.
        quant_method: The name under which transformers knows Glowplug.

    Raises:
        TypeError, ValueError: An argument has a wrong type or value.
    """

    quantize: str | None = None
    method: str = "max"
    ignore: Sequence[str] | str | None = None
    quantize_head: str | None = None
    activations: str = "auto"
    backend: BackendChoice = "auto"
    kv_dtype: torch.dtype | str | None = None
    page_size: int = 64
    cache_tokens: int | None = None
    fuse: bool = True
    pdl: str | bool = "auto"
    strict: bool = False
    batch_invariant: bool = False
    quant_method: Any = field(default=QUANT_METHOD, repr=False)

    def __post_init__(self) -> None:
        """Check the arguments, and give each one spelling, which JSON can hold."""
        if self.quant_method != QUANT_METHOD:
            raise ValueError(f"quant_method must be {QUANT_METHOD!r}, got {self.quant_method!r}")
        check_flag("strict", self.strict)
        check_cache_tokens(self.cache_tokens)
        backend = check_backend_choice(self.backend)
        self.backend = backend if isinstance(backend, str) else list(backend)

        given = self._given_settings()
        settings = Settings(**given)
        check_pdl_variable(settings.pdl)
        for name in given:
            setattr(self, name, getattr(settings, name))
        self.ignore = list(settings.ignore)
        if settings.kv_dtype is not None:
            self.kv_dtype = dtype_name(settings.kv_dtype)

    def to_settings(self, defaults: Settings, dtype: torch.dtype | str) -> Settings:
        """Return the settings of one model. `defaults` are those that its checkpoint asks for."""
        given: dict[str, Any] = self._given_settings() | {"dtype": dtype}
        return replace(defaults, **given)

    def _given_settings(self) -> dict[str, Any]:
        names = [each.name for each in fields(self) if each.name in SETTING_NAMES]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}
