"""Find out what a module of transformers' experts computes.

Such a module keeps to transformers' experts interface: it is given the routing, its attributes say
how its weights lie, and `_apply_gate` or `act_fn` is its activation. Routers and shared experts are
other modules, and run as they are.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from glowplug.layers.storage import StackLayout
from glowplug.models.describing.tracing import (
    META,
    TRACING,
    NotShown,
    Trace,
    running,
    set_in_configs,
)
from glowplug.ops.moe import ACT_FNS, CLAMPED_ACT_FNS, activate

# Gate and up take each pair of these. They reach past any limit, and tell the two GELUs apart.
_PROBES = (-3e4, -300, -20, -5, -2.5, -1, -0.3, 0.1, 0.7, 1.5, 2.5, 4, 9, 20, 300, 3e4)
_TOLERANCE = 2e-6
_NUM_TOKENS = 3
# Where a run leaves the number of experts that each token was given.
_TOP_K = "glowplug_top_k"


def read_experts(module: Any) -> dict[str, Any]:
    """Return the fields of the module's `MoeSpec`, other than `top_k`. Raises `NotShown`."""
    # The defaults are for Llama 4, whose experts do not say.
    gated, bias = getattr(module, "has_gate", True), getattr(module, "has_bias", False)
    layout = StackLayout.of(module)
    stack = "gate_up_proj" if gated else "up_proj"
    names = {stack, "down_proj"}
    if bias:
        names |= {f"{name}_bias" for name in names}
    parameters = dict(module.named_parameters(recurse=False))
    if parameters.keys() != names or parameters["down_proj"].ndim != 3:
        raise NotShown(f"experts with the weights {', '.join(parameters)} are not supported")

    up, down = parameters[stack], parameters["down_proj"]
    if layout.is_transposed:
        up, down = up.mT, down.mT
    num_experts, hidden_size, width = down.shape
    if up.shape != (num_experts, (2 if gated else 1) * width, hidden_size):
        raise NotShown("experts whose two products do not fit together are not supported")
    if down.numel() == 0:
        raise NotShown("the experts have no weights")
    return {
        "num_experts": num_experts,
        "hidden_size": hidden_size,
        "intermediate_size": width,
        "gated": gated,
        "bias": bias,
        **_find_activation(module, gated=gated, is_interleaved=layout.is_interleaved),
    }


def has_norm_after_experts(module: nn.Module) -> bool:
    """Whether each expert's output is normalized before its routing weight is applied."""
    return bool(getattr(module, "has_post_expert_norm", False))


def _find_activation(module: Any, *, gated: bool, is_interleaved: bool) -> dict[str, Any]:
    """Compare the module's activation with each of Glowplug's, on values."""
    probes = torch.tensor(_PROBES, dtype=torch.float32, device="cpu")
    gate, up = torch.meshgrid(probes, probes, indexing="ij")
    try:
        if not gated:
            theirs = module.act_fn(up.clone())
        elif not hasattr(module, "_apply_gate"):
            theirs = module.act_fn(gate.clone()) * up
        elif is_interleaved:
            theirs = module._apply_gate(torch.stack([gate, up], dim=-1).flatten(-2))
        else:
            theirs = module._apply_gate(torch.cat([gate, up], dim=-1))
    # An activation with weights of its own cannot run, and is none of ours.
    except Exception:
        theirs = None

    if isinstance(theirs, Tensor) and theirs.shape == up.shape and not theirs.is_meta:
        # Rounding errors in the gate's function are multiplied by up.
        tolerance = _TOLERANCE * (theirs.abs() + up.abs().clamp_min(1))
        for fields in _candidate_activations(module, gated=gated):
            ours = activate(gate=gate if gated else None, up=up, **fields)
            if ((ours - theirs).abs() <= tolerance).all():
                return fields
    raise NotShown(f"the activation of {type(module).__name__} is none that MoE has")


def _candidate_activations(module: Any, *, gated: bool) -> Iterator[dict[str, Any]]:
    for act_fn in ACT_FNS:
        if act_fn not in CLAMPED_ACT_FNS:
            yield {"act_fn": act_fn}
    # Families have their own names for the limit.
    limits = [value for value in vars(module).values() if type(value) in (int, float)]
    for act_fn in CLAMPED_ACT_FNS if gated else ():
        for limit in limits:
            if 0 < limit < max(_PROBES):
                yield {"act_fn": act_fn, "swiglu_limit": float(limit)}


def find_top_k(model: Any, decoder: Any, experts: Mapping[str, nn.Module]) -> dict[str, int]:
    """Return, by path, how many experts a token is given. Experts that do not run are left out."""
    set_in_configs(model, "_experts_implementation", TRACING)
    hidden_size = getattr(decoder.config, "hidden_size", None)
    trace = Trace()
    for path in experts:
        owner = model.get_submodule(path.rpartition(".")[0])
        with suppress(NotShown), running(trace, path):
            owner(torch.empty(1, _NUM_TOKENS, hidden_size, device=META))  # type: ignore[arg-type]
    if not all(_TOP_K in vars(module) for module in experts.values()):
        # Some routers need more than the hidden states, such as the tokens' ids.
        with suppress(NotShown), running(trace, "the decoder"):
            input_ids = trace.pose(torch.ones(1, _NUM_TOKENS, dtype=torch.long))
            decoder(input_ids=input_ids, use_cache=False)
    return {path: vars(each)[_TOP_K] for path, each in experts.items() if _TOP_K in vars(each)}


def _stand_in(module: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
    tensors = [*args, *kwargs.values()]
    (ids,) = (each for each in tensors if not each.is_floating_point())
    hidden_states, weights = (each for each in tensors if each.is_floating_point())
    if ids.ndim == 2 and ids.shape == weights.shape and hidden_states.ndim == 2:
        vars(module)[_TOP_K] = ids.shape[1]
    # Its value does not matter, only that it depends on all three.
    return hidden_states * (ids * weights).sum(-1, keepdim=True)


ALL_EXPERTS_FUNCTIONS.register(TRACING, _stand_in)
