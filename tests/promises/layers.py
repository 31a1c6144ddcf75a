"""The layers and models whose weights are stored, and the calls that show what they hold.

The recorder saves them with random weights. A test makes them again with other random weights, so
whatever a load leaves out shows. Stored files depend on these shapes: add to them, but change none.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

import glowplug as gp

FORMATS = ("bf16", "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
FORMATS_WITH_INPUT_SCALES = ("fp8_tensor", "fp8_channel", "nvfp4")


def _weight(format: str, *shape: int, calibrated: bool = False, **options: Any) -> Any:
    """Rows differ widely in size, so that a misplaced scale changes the result."""
    dense = torch.randn(shape) * torch.rand(*shape[:-1], 1) * shape[-1] ** -0.5
    input_scale = (1 + torch.rand(shape[:-2])) / 448 if calibrated else None
    return gp.quantize(dense, format, input_scale=input_scale, **options)


def _linear(format: str, backend: str, dtype: torch.dtype = torch.bfloat16, **options: Any) -> Any:
    # Two blocks of 128 along K, of which the second is cut short.
    weight = _weight(format, 24, 160, **options)
    return gp.Linear(weight, torch.randn(24), dtype=dtype, backend=backend, activations="a16")


def _joined_linear(format: str, backend: str) -> Any:
    """Its parts keep their own scales: by row in `fp8_block`, and global ones in `nvfp4`."""
    weight = gp.QuantizedWeight.cat([_weight(format, rows, 160) for rows in (16, 8)])
    return gp.Linear(weight, backend=backend, activations="a16")


def _tall_linear(backend: str) -> Any:
    """It has two blocks of 128 along N."""
    return gp.Linear(_weight("fp8_block", 136, 32), backend=backend, activations="a16")


def _moe(
    format: str, backend: str, gated: bool = True, calibrated: bool = False, **options: Any
) -> Any:
    gate, up = (_weight(format, 2, 32, 64, calibrated=calibrated) for _ in range(2))
    down = _weight(format, 2, 64, 32, calibrated=calibrated)
    gate = gate if gated else None
    return gp.MoE(gate, up, down, top_k=2, backend=backend, activations="a16", **options)


def _moe_with_extras(backend: str) -> Any:
    biases = {"gate_bias": (2, 32), "up_bias": (2, 32), "down_bias": (2, 64)}
    extras = {name: torch.randn(shape) for name, shape in biases.items()}
    # Not random, since `WeightManager` refuses a state dict with another map.
    expert_map = [-1, 1, -1, -1, 0, -1]
    return _moe("mxfp4", backend, act_fn="swigluoai", expert_map=expert_map, **extras)


def _attention(backend: str, fp8_cache: bool = False, sinks: bool = False) -> Any:
    options: dict[str, Any] = {"sinks": 2 * torch.randn(4)} if sinks else {}
    if fp8_cache:
        k_scale, v_scale = (0.5 + torch.rand(2)).tolist()
        options |= {"kv_dtype": "fp8", "k_scale": k_scale, "v_scale": v_scale}
    return gp.PagedAttention(4, 2, 16, page_size=16, backend=backend, **options)


# By name, a function from a back end's name to a layer with random weights.
LAYERS: dict[str, Callable[[str], Any]] = {
    **{f"linear-{f}": partial(_linear, f) for f in FORMATS},
    **{
        f"linear-{f}-calibrated": partial(_linear, f, calibrated=True)
        for f in FORMATS_WITH_INPUT_SCALES
    },
    "linear-bf16-float16": partial(_linear, "bf16", dtype=torch.float16),
    "linear-nvfp4-weight-only": partial(_linear, "nvfp4", weight_only=True),
    "linear-nvfp4-joined": partial(_joined_linear, "nvfp4"),
    "linear-fp8_block-joined": partial(_joined_linear, "fp8_block"),
    "linear-fp8_block-tall": _tall_linear,
    **{f"moe-{f}": partial(_moe, f) for f in FORMATS},
    **{f"moe-{f}-calibrated": partial(_moe, f, calibrated=True) for f in FORMATS_WITH_INPUT_SCALES},
    "moe-nvfp4-ungated": partial(_moe, "nvfp4", gated=False, act_fn="relu2"),
    "moe-mxfp4-biases-expert-map": _moe_with_extras,
    "attention-sinks": partial(_attention, sinks=True),
    "attention-fp8": partial(_attention, fp8_cache=True),
    "attention-fp8-sinks": partial(_attention, fp8_cache=True, sinks=True),
}


def _values(*shape: int) -> Tensor:
    """Return inputs between -1 and 1 that no change to torch's random numbers can alter."""
    steps = torch.arange(torch.Size(shape).numel())
    return ((steps * steps * 7 + steps * 3) % 61 / 32 - 1).view(shape)


@torch.no_grad()
def call_layer(layer: Any) -> Tensor:
    """Return a layer's output for fixed inputs, which reach every expert."""
    if isinstance(layer, gp.Linear):
        return layer(_values(3, layer.in_features).to(layer.dtype))
    if isinstance(layer, gp.MoE):
        ids = torch.arange(6).view(3, 2) % (layer.spec.global_experts or 2)
        return layer(_values(3, 64).to(layer.dtype), ids, torch.tensor([[0.75, 0.25]] * 3))
    cache_dtype = torch.float8_e4m3fn if layer.spec.fp8_cache else layer.dtype
    k_cache, v_cache = (3 * _values(2, 1, 16, 2, 16)).to(cache_dtype)
    page_table, seq_lens, cu_seqlens_q = (torch.tensor(v).int() for v in ([[0]], [5], [0, 3]))
    q = _values(3, 4, 16).to(layer.dtype)
    return layer(q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q, max_query_len=3)


def _fingerprint(tensor: Tensor) -> str:
    raw = tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(raw).hexdigest()[:16]}"


def weight_fingerprints(module: torch.nn.Module) -> dict[str, str]:
    """Return the dtype, shape and checksum of each weight's values and scales within a module."""
    fingerprints = {}
    for path, layer in module.named_modules():
        if isinstance(layer, gp.Linear | gp.MoE):
            for role, weight in layer.unpack().items():
                for field, tensor in weight.tensors().items():
                    fingerprints[f"{path}.{role}.{field}".lstrip(".")] = _fingerprint(tensor)
    return fingerprints


def load_layer(file: Path, backend: str = "torch") -> Any:
    """Make the layer that a stored state dict is named after, and load that into it."""
    layer = LAYERS[file.stem](backend)
    layer.load_state_dict(load_file(file))
    return layer


_SIZES = {
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
}
# By name: the arguments of a transformers config, and those of `hf.convert`.
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "llama": (
        {"model_type": "llama", **_SIZES, "tie_word_embeddings": True, "attention_bias": True},
        {"quantize": "fp8_block", "kv_dtype": "fp8"},
    ),
    # transformers gives Mixtral's tensors other names as it saves them.
    "mixtral": ({"model_type": "mixtral", **_SIZES, "num_local_experts": 2}, {"quantize": "nvfp4"}),
}


def make_model(name: str, config: Any) -> Any:
    """Return a converted model in which every weight is random, even those of the norms."""
    from transformers import AutoModelForCausalLM

    dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for parameter in dense.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) / 4)
    return gp.hf.convert(dense, activations="a16", **MODELS[name][1])


@torch.no_grad()
def call_model(model: Any) -> Tensor:
    return model(torch.arange(16)[None]).logits[0]
