"""The objects that public functions return, with the attributes that programs read.

Their classes have no public name, so each is made here as a user would get it.
"""

from collections.abc import Callable
from typing import Any

import pytest
import torch

import glowplug as gp
from glowplug import errors
from glowplug.backends import b12x

_SPEC = gp.GemmSpec(128, 128, format="nvfp4")


def linear() -> gp.Linear:
    return gp.Linear(gp.quantize(torch.randn(32, 128), "fp8_block"))


def _moe() -> gp.MoE:
    return gp.MoE(*torch.randn(3, 2, 32, 32), top_k=1)


def warmup_report() -> Any:
    return gp.warm_up(_SPEC, target="sm120", dry_run=True)


def _warmup_handle() -> Any:
    handle = gp.start_warm_up(_SPEC, target="sm120", dry_run=True)
    handle.wait()
    return handle


def _warmup_error() -> gp.WarmupError:
    with pytest.raises(gp.WarmupError) as caught:
        gp.warm_up([gp.B12xWarmupUnit("failing", "failing", lambda: 1 / 0)])
    return caught.value


def _no_backend_error() -> errors.NoBackendError:
    with pytest.raises(errors.NoBackendError) as caught:
        gp.select(_SPEC, target="sm90", backend="b12x")
    return caught.value


def _freeze() -> Any:
    with gp.freeze() as frozen:
        return frozen


def _offline() -> Any:
    with gp.offline("sm120") as target:
        return target


def _reload_report() -> Any:
    layer = linear()
    return gp.WeightManager(layer).reload(layer.state_dict())


class _NormThenLinear(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = torch.nn.RMSNorm(128, dtype=torch.bfloat16)
        weight = gp.quantize(torch.randn(32, 128), "fp8_block")
        self.linear = gp.Linear(weight, activations="quantized")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(self.norm(x))


def fusion_report() -> Any:
    """Return a report with one match."""
    model = _NormThenLinear()
    fusion = gp.blocks.Fusion(model, backend="eager")
    with torch.no_grad():
        torch.compile(model, backend=fusion)(torch.ones(2, 128, dtype=torch.bfloat16))
    return fusion.report


def dense_llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=16,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=None,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config).bfloat16()


_LAYER = "spec b12x_warmup_provider.get_b12x_warmup_unit"

# By name: a function that makes the object, and the attributes that the recorder writes down.
OBJECTS: dict[str, tuple[Callable[[], Any], str]] = {
    "glowplug": (lambda: gp, "__version__"),
    "Linear()": (linear, f"{_LAYER} in_features out_features"),
    "MoE()": (_moe, _LAYER),
    "PagedAttention()": (lambda: gp.PagedAttention(2, 1, 16), _LAYER),
    "GemmSpec()": (lambda: _SPEC, "op"),
    "WeightManager()": (lambda: gp.WeightManager(linear()), "model"),
    "WeightManager.reload()": (
        _reload_report,
        "reused replaced bytes seconds version reasons ignored graphs_valid",
    ),
    "select()": (
        lambda: gp.select(_SPEC, target="sm120"),
        "spec backend rejected routes notes route_for",
    ),
    "select().routes[0]": (
        lambda: gp.select(_SPEC, target="sm120").routes[0],
        "min_tokens max_tokens activations method product",
    ),
    "warm_up()": (
        warmup_report,
        "target on_gpu units binaries compiled cached received failed deferred seconds "
        "scratch_bytes unsupported dry_run to_dict",
    ),
    "warm_up().units[0]": (
        lambda: warmup_report().units[0],
        "name count binaries compiled cached seconds scratch_bytes error deferred buckets to_dict",
    ),
    "start_warm_up()": (_warmup_handle, "done ready progress wait cancel __await__"),
    "WarmupError()": (_warmup_error, "report.failed"),
    "NoBackendError()": (_no_backend_error, "rejected"),
    "TrialError()": (lambda: errors.TrialError("wrong values"), "in_use"),
    "freeze()": (_freeze, "misses on_miss save_profile"),
    "offline()": (_offline, "name arch sm_count shared_bytes"),
    "b12x.probe()": (lambda: b12x.probe("sm120"), "state reason"),
    "Fusion.report.matches[0]": (
        lambda: fusion_report().matches[0],
        "kind layers backends residual reason",
    ),
    "glowplug.hf.convert()": (
        lambda: gp.hf.convert(dense_llama()),
        "glowplug_report.converted glowplug_report.kept glowplug_report.unsupported",
    ),
}
