"""Run transformers' Gated DeltaNet modules on a `GatedDeltaNet` layer and the pool's states.

transformers has no interface for linear attention, as it has for attention. So the module gets a
subclass with another `forward`. Its projections and parameters stay, under their own names, and
are loaded, reloaded, trained and saved as they were.
"""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import force_accelerate_hooks

from glowplug._util.autograd import is_recomputing
from glowplug.backends.torch.delta_net import advance, store_states
from glowplug.hf.step import Step
from glowplug.hf.training_attention import takes_training_path
from glowplug.layers.delta_net import GatedDeltaNet
from glowplug.ops.delta_net import DeltaNetCall, DeltaNetSpec


class RecurrentForward(nn.Module):
    """Comes before transformers' class among the bases of a module that has `recurrent`."""

    recurrent: GatedDeltaNet

    # The layer reads the weights of these two children, and does not call them.
    @force_accelerate_hooks(["conv1d", "norm"])
    def forward(
        self: Any, hidden_states: Tensor, *_: Any, glowplug_step: Step | None = None, **unused: Any
    ) -> Tensor:
        """hidden_states: `[batch, positions, hidden]`. The step replaces the cache and the mask."""
        layer, step = self.recurrent, glowplug_step
        if step is None:
            raise ValueError(
                "this linear attention runs only within a decoder that glowplug.hf has prepared"
            )
        projected = _project(self, layer.spec, hidden_states)
        result_dtype = projected[0].dtype
        # The layer takes a row for each token, without padding.
        token_indices = step.token_indices
        if token_indices is not None:
            projected = [each[token_indices] for each in projected]
        weights = self.conv1d.weight.squeeze(1), self.A_log, self.dt_bias, self.norm.weight
        # The modules around the layer may have been cast to float32, or autocast may be on.
        tensors = [each.to(layer.dtype) for each in (*projected, *weights)]

        if takes_training_path(self, step, *tensors):
            out = _run_for_training(layer, tensors, step)
        elif step.drafts is not None:
            per_token, cast_weights = tensors[: len(projected)], tensors[len(projected) :]
            out = step.drafts.run(layer, per_token, cast_weights, step.state_slots)
        else:
            batch_layout = step.state_slots, step.cu_seqlens_q, step.max_query_len
            out = layer(*tensors, *step.states_of(layer), *batch_layout)

        batch, positions, _hidden_size = hidden_states.shape
        out = out.flatten(1).to(result_dtype)
        if token_indices is not None:
            out = out.new_zeros(batch * positions, out.shape[1]).index_copy_(0, token_indices, out)
        return self.out_proj(out.unflatten(0, (batch, positions)))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle finds a class by its name, which one that is made at run time does not have."""
        _, stock_class = type(self).__bases__
        return _new_module, (stock_class,), self.__getstate__()


def use_recurrent_layer(module: nn.Module, layer: GatedDeltaNet) -> None:
    """Make one of transformers' Gated DeltaNet modules call `layer`."""
    module.add_module("recurrent", layer)
    stock_class: type = type(module)
    module.__class__ = _subclass_of(stock_class)


@cache
def _subclass_of(stock_class: type) -> type[nn.Module]:
    # It keeps the name, by which adapters and `_no_split_modules` know it.
    return type(stock_class.__name__, (RecurrentForward, stock_class), {"__module__": __name__})


def _new_module(stock_class: type) -> nn.Module:
    return object.__new__(_subclass_of(stock_class))


def _project(module: Any, spec: DeltaNetSpec, hidden_states: Tensor) -> list[Tensor]:
    """Return q, k, v, z, b and a as views `[batch * positions, num_key_heads, width]`."""
    widths = spec.input_widths()

    def by_key_head(columns: Tensor) -> Tensor:
        return columns.flatten(0, 1).unflatten(1, (spec.num_key_heads, -1))

    if hasattr(module, "in_proj_qkvz"):
        # Qwen3-Next keeps all the columns of a key head together.
        qkvz = by_key_head(module.in_proj_qkvz(hidden_states))
        ba = by_key_head(module.in_proj_ba(hidden_states))
        return [*qkvz.split(widths[:4], dim=2), *ba.split(widths[4:], dim=2)]
    qkv_sizes = [spec.num_key_heads * width for width in widths[:3]]
    qkv = module.in_proj_qkv(hidden_states).split(qkv_sizes, dim=2)
    gates = [each(hidden_states) for each in (module.in_proj_z, module.in_proj_b, module.in_proj_a)]
    return [by_key_head(each) for each in (*qkv, *gates)]


def _run_for_training(layer: GatedDeltaNet, tensors: list[Tensor], step: Step) -> Tensor:
    """Compute what `layer` would, so that autograd can follow. All sequences start in this step.

    Gradient checkpointing runs this again when the step is over. Its slots may belong to other
    sequences by then, so the zeros that they started with are made anew.
    """
    device, num_seqs = layer.device, len(step.seq_lens)
    zeros = [torch.zeros(s, dtype=t, device=device) for s, t in layer.spec.state_tensors(1)]
    slots = step.seq_lens.new_zeros(num_seqs)
    batch_layout = slots, step.cu_seqlens_q, step.max_query_len, slots
    call = DeltaNetCall._make((*tensors, *zeros, *batch_layout))
    with nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False):
        out, new_history, new_state = advance(layer.spec, call)
    if not is_recomputing():
        # Later steps may go on from this one, as they do after any other.
        assert step.state_slots is not None
        history, state = step.states_of(layer)
        in_pool = call._replace(history=history, state=state, new_slots=step.state_slots)
        store_states(in_pool, new_history, new_state)
    return out
