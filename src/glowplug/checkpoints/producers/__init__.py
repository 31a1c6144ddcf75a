"""The quantization configs of ModelOpt, compressed-tensors, Quark, AWQ, GPTQ and transformers."""

from typing import Any

from glowplug.checkpoints.producers import compressed_tensors, int4, modelopt, quark, transformers
from glowplug.checkpoints.producers.common import read_table, word
from glowplug.checkpoints.schemes import Quantization


def read_quantization(config: Any) -> Quantization:
    """Parse a checkpoint's quantization config, to pass to `QuantizedWeight.from_checkpoint`.

    Parsing it once saves time if the config lists thousands of modules. A format that Glowplug
    does not support is no error here. It is refused when a module that has it is read.

    Args:
        config: The `quantization_config` of `config.json`, all of `hf_quant_config.json` or of
            `quantize_config.json`, or None for an unquantized checkpoint. A result of this
            function is returned as it is.

    Returns:
        The config in a form that is the same for all producers.

    Raises:
        ValueError: The config is malformed. The message names the field.
    """
    if isinstance(config, Quantization):
        return config
    if config is None:
        return Quantization()
    config = read_table("quantization_config", config)
    if not config:
        return Quantization()
    if "quantization" in config:
        return modelopt.read(read_table("quantization", config["quantization"]))

    method = word(config.get("quant_method")).replace("_", "-")
    # A `GlowplugConfig` holds options for loading, and says nothing of the stored weights.
    if method == "glowplug":
        return Quantization()
    # ModelOpt may also write `config_groups`, so look for it before compressed-tensors.
    if method.startswith("modelopt") or "quant_algo" in config:
        return modelopt.read(config)
    if method in ("compressed-tensors", "sparseml") or (not method and "config_groups" in config):
        return compressed_tensors.read(config)
    if method in ("awq", "gptq"):
        return int4.read(config)
    # AutoGPTQ's own file names no method.
    if not method and {"bits", "desc_act"} <= config.keys():
        return int4.read({**config, "quant_method": "gptq"})
    if method == "quark":
        return quark.read(config)
    return transformers.read(method, config)
