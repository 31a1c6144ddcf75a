"""The hooks through which diffusers' `from_pretrained` and `from_single_file` call Glowplug."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from glowplug._util.checks import check_dtype, resolve_device
from glowplug._util.messages import with_printable_errors
from glowplug.conversion.module_methods import adapt_module_methods
from glowplug.diffusers.loading import ModelLoader

logger = logging.getLogger(__name__)


class GlowplugQuantizer(DiffusersQuantizer):
    """diffusers makes one for each load, and calls these methods in the order that they stand in.

    Its own loop over tensors would cast scales and skip the names that the model lacks. So the
    layers' tensors are taken out of each file before that loop sees them.
    """

    quantization_config: Any
    use_keep_in_fp32_modules = True
    is_serializable = True
    # Adapters can be trained.
    is_trainable = True
    is_compileable = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._device = torch.device("cpu")
        self._names: list[str] = []
        self._loader: ModelLoader | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """diffusers calls this again once it has turned a word such as "auto" into devices."""
        if not isinstance(device_map, dict):
            return
        devices = {each if each == "disk" else resolve_device(each) for each in device_map.values()}
        device = next(iter(devices), self._device)
        if len(devices) > 1 or not isinstance(device, torch.device):
            raise ValueError(
                f"Glowplug loads a diffusers model onto one device, and device_map names "
                f"{', '.join(sorted(map(str, devices)))}. To save GPU memory, load it on the CPU "
                "and use glowplug.blocks.offload_blocks"
            )
        self._device = device

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        return None if torch_dtype is None else check_dtype("torch_dtype", torch_dtype)

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[str]
    ) -> list[str]:
        # diffusers keeps this list, and warns of the names in it that the model lacks.
        self._names = list(loaded_keys)
        return self._names

    @with_printable_errors
    def _process_model_before_weight_loading(
        self,
        model: Any,
        keep_in_fp32_modules: Collection[str] = (),
        state_dict: dict[str, Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        """Only `from_single_file` gives a `state_dict`, in which it has renamed the tensors."""
        names = self._names if state_dict is None else list(state_dict)
        loader = ModelLoader(model, self.quantization_config, names, keep_in_fp32_modules)
        self._names[:] = [name for name in self._names if not loader.claims(name)]
        self._loader = loader
        if state_dict is not None:
            loader.take_from(state_dict, self._device)

    @with_printable_errors
    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._loader is not None:
            self._loader.take_from(state_dict, self._device)
        return state_dict

    @with_printable_errors
    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        assert self._loader is not None
        self._loader.finish()
        model.glowplug_report = self._loader.report
        adapt_module_methods(model)
        # Our layers follow a cast. This flag would make diffusers refuse every `to(dtype=...)`,
        # also those within its own `save_lora_adapter` and `from_pipe`.
        model.is_quantized = False
        logger.info("Loaded %s: %s", type(model).__name__, self._loader.report.summary())
        # The model keeps this object, which must not keep the model.
        self._loader = None
        self._names = []
