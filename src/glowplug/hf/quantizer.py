"""Glowplug as a quantizer of transformers, which `from_pretrained` finds by a `GlowplugConfig`.

transformers finds the files, builds the model on the meta device and computes its buffers. It then
reads no weights, since it would hold them dense, and would fill any that are missing with random
values. `fill_model` reads them instead, by the model's own rules for names, ties and dtypes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer

from glowplug._util.checks import resolve_device
from glowplug._util.files import find_file
from glowplug._util.messages import with_printable_errors
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.sources import FileSource
from glowplug.hf import early_hooks
from glowplug.hf.filling import LoadRequest, fill_model, head_start
from glowplug.hf.quantization_config import QUANT_METHOD, GlowplugConfig
from glowplug.models.config import read_config
from glowplug.models.config_files import read_folder
from glowplug.warmup.background import WarmupHandle


@dataclass(frozen=True)
class Prepared:
    """What `load` has done before it calls `from_pretrained`.

    Attributes:
        request: It has been checked.
        source: The checkpoint.
        build: What `head_start` gave.
    """

    request: LoadRequest
    source: FileSource
    build: WarmupHandle | None


_prepared: ContextVar[Prepared | None] = ContextVar("prepared", default=None)


@contextmanager
def prepared_as(prepared: Prepared) -> Iterator[None]:
    """Have a `from_pretrained` within the block take over from `prepared`."""
    token = _prepared.set(prepared)
    try:
        yield
    finally:
        _prepared.reset(token)


@register_quantizer(QUANT_METHOD)
class GlowplugQuantizer(HfQuantizer):
    """The hooks of `from_pretrained`, in the order in which it calls them."""

    quantization_config: GlowplugConfig

    def __init__(self, quantization_config: GlowplugConfig, **options: Any) -> None:
        # A copy is checked again, in case the user has changed an attribute.
        super().__init__(replace(quantization_config), **options)
        self.pre_quantized = False
        # `early_hooks` sets these: the checkpoint's own `quantization_config`, and the user's
        # `attn_implementation`.
        self.stored_section: Any = None
        self.own_attention: str | None = None

    @property
    def is_trainable(self) -> bool:
        """Adapters can be trained on the layers."""
        return True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if _prepared.get() is None:
            early_hooks.check_installed()

    def update_device_map(self, device_map: Any) -> dict[str, Any]:
        prepared = _prepared.get()
        self._device = _one_device(device_map) if prepared is None else prepared.request.device
        return {"": self._device}

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._files = options["checkpoint_files"]
        if not self._files and _prepared.get() is None:
            raise ValueError(
                "GlowplugConfig needs a checkpoint's files; glowplug.hf.convert takes a model in "
                "memory"
            )
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("GlowplugConfig cannot be used with transformers' parallelism")
        # Until the last hook, the model seems to have no weights and to expect any name.
        self._ties = model.all_tied_weights_keys
        model.all_tied_weights_keys = {}
        model._adjust_missing_and_unexpected_keys = self._take_loading_info
        model.state_dict = lambda *args, **kwargs: {}
        # Kernels from the hub would replace modules' code, and read the dense weights directly.
        model.set_use_kernels = lambda *args, **kwargs: None

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> list[Any]:
        """Take the rules for names, among which is the user's `key_mapping`."""
        self._transforms = list(weight_conversions)
        return []

    def _take_loading_info(self, loading_info: Any) -> None:
        """Keep transformers from calling every tensor unexpected. The last hook fills it in."""
        loading_info.unexpected_keys = set()
        self._loading_info = loading_info

    @with_printable_errors
    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        del model.state_dict, model.set_use_kernels, model._adjust_missing_and_unexpected_keys
        model.all_tied_weights_keys = self._ties
        # Without this list, saving takes the names from the model's own rules.
        del model._weight_conversions

        # The model keeps its quantizer, which needs these no longer.
        transforms, self._transforms = self._transforms, []
        prepared = _prepared.get()
        if prepared is not None:
            fill_model(model, prepared.request, prepared.source, transforms, prepared.build)
            return

        request = self._make_request(model)
        with head_start(request, model.config.dtype) as build:
            source = None
            if request.device.type != "meta":
                source = FileSource(self._files)
                source.config = source.config or self.stored_section
            fill_model(model, request, source, transforms, build)
        # `output_loading_info` returns this.
        self._loading_info.unexpected_keys = set(model.glowplug_report.unused)
        self._loading_info.missing_keys = set(model.glowplug_report.initialized)

    def _make_request(self, model: Any) -> LoadRequest:
        name = str(model.config.name_or_path)
        folder = Path(self._files[0]).parent
        if find_file(folder, "config.json") is not None:
            _, quantization = read_folder(name, folder)
        else:
            quantization = read_quantization(self.stored_section)
        # The model that was built counts, since the user may have chosen its class and its sizes.
        values = model.config.to_dict() | {"architectures": None}
        return LoadRequest(
            name=name,
            config=self.quantization_config,
            shapes=read_config(name, values, quantization, type(model)),
            quantization=quantization,
            device=self._device,
            own_attention=self.own_attention,
        )


def _one_device(device_map: Any) -> torch.device:
    """Return the device that a map names. No map, or a strategy such as "auto", means the GPU."""
    if not isinstance(device_map, Mapping) or not device_map:
        return resolve_device(None)
    places = list(dict.fromkeys(device_map.values()))
    if "disk" not in places:
        devices = {resolve_device(place) for place in places}
        if len(devices) == 1:
            return devices.pop()
    raise ValueError(
        f"Glowplug loads a model on one device, and device_map names {', '.join(map(str, places))}"
        "; if the model does not fit, load it on the CPU and use glowplug.blocks.offload_blocks"
    )
