"""`GatedDeltaNet`, and its custom op for `torch.compile`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from glowplug._util.checks import check_count, check_tensor
from glowplug.layers.anchored import AnchoredLayer
from glowplug.layers.calls import run_plan
from glowplug.layers.custom_ops import resolve_key, with_failing_backward
from glowplug.ops.delta_net import DeltaNetCall, DeltaNetSpec
from glowplug.selection import BackendChoice

_INDEX_DTYPES = (torch.int32,)


class GatedDeltaNet(AnchoredLayer[DeltaNetSpec]):
    """The linear attention of Qwen3-Next and Qwen3.5, between its projections, for inference.

    It does the short convolution, the gates, the delta rule and the gated norm. One call takes any
    mix of prefill and decode sequences. The caller owns the weights, which are small, and the two
    tensors of `spec.state_tensors(num_slots)`, in which each sequence has a slot.

    Args:
        num_key_heads: The number of query and key heads.
        num_value_heads: The number of value heads, a multiple of `num_key_heads`.
        key_dim: The size of each query and key head.
        value_dim: The size of each value head.
        conv_size: How many tokens the convolution sees, the new one included.
        eps: The epsilon of the output's RMS norm.
        dtype: The dtype of the inputs, the weights and the output. The state is float32.
        device: Defaults to torch's default.
        backend: "auto" takes the first back end that can run the layer. A list of names is an
            order of preference. One name pins that back end, and never falls back.
        batch_invariant: A token's result has the same bits in any batch, and in prefill, chunked
            prefill or decode. A prefill then takes one token at a time, which is slow.

    Raises:
        TypeError, ValueError: An argument has a wrong type or value.
        NoBackendError: None of the requested back ends can run the layer.
    """

    def __init__(
        self,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        conv_size: int = 4,
        eps: float = 1e-6,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        backend: BackendChoice = "auto",
        batch_invariant: bool = False,
    ) -> None:
        spec = DeltaNetSpec(
            num_key_heads,
            num_value_heads,
            key_dim,
            value_dim,
            conv_size=conv_size,
            eps=eps,
            dtype=dtype,
            batch_invariant=batch_invariant,
        )
        super().__init__(spec, backend, device, tensors={})

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        z: Tensor,
        b: Tensor,
        a: Tensor,
        conv: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        norm: Tensor,
        history: Tensor,
        state: Tensor,
        slots: Tensor,
        cu_seqlens_q: Tensor,
        max_query_len: int | None = None,
        new_slots: Tensor | None = None,
    ) -> Tensor:
        """Run each sequence's new tokens through its state, and update that in place.

        The six inputs hold the new tokens of all sequences, end to end. They are laid out by key
        head, so that views of a projection's result serve whichever way it orders its columns.
        `group` is the number of value heads per key head.

        Args:
            q: `[tokens, num_key_heads, key_dim]`, before the convolution.
            k: The same.
            v: `[tokens, num_key_heads, group * value_dim]`, before the convolution.
            z: The same shape: the output's gate, before SiLU.
            b: `[tokens, num_key_heads, group]`: the strength of the update, before the sigmoid.
            a: The same shape: the size of the decay's step, before `dt_bias` and softplus.
            conv: `[channels, conv_size]`: the convolution of all of q, then of k, then of v.
            a_log: `[num_value_heads]`: the log of each head's rate of decay.
            dt_bias: `[num_value_heads]`.
            norm: `[value_dim]`: the weight of the output's RMS norm.
            history: The first of `spec.state_tensors`, contiguous. Zero a new sequence's slot.
            state: The second, likewise.
            slots: int32 `[seqs]`: each sequence's slot. A sequence whose slot is -1, or any other
                outside the tensors, is skipped, as is one without tokens.
            cu_seqlens_q: int32 `[seqs + 1]`: where each sequence starts in `q`, and the last ends.
            max_query_len: An upper bound on any one sequence's new tokens. Pass 1 for a decode
                batch to spare it the prefill launches. A sequence over the bound gets undefined
                values, and an undefined state.
            new_slots: int32 `[seqs]`: where the new states go, if not back to `slots`. With -1 a
                state is dropped. No sequence may write a slot that another one reads or writes.

        Returns:
            `[tokens, num_value_heads, value_dim]`. Tokens of a skipped sequence, or of none, get
            zeros.

        Raises:
            TypeError, ValueError: An input has another shape, dtype or device.
        """
        if self.reload_error is not None:
            self.check_usable()
        tensors = q, k, v, z, b, a, conv, a_log, dt_bias, norm
        new_slots = slots if new_slots is None else new_slots
        self._check_inputs(tensors)
        self._check_states(history, state, slots, cu_seqlens_q, new_slots)
        num_tokens = q.shape[0]
        if max_query_len is None:
            max_query_len = num_tokens

        sources = [tensor for tensor in tensors if tensor.requires_grad]
        if sources:
            tensors = tuple(tensor.detach() for tensor in tensors)  # type: ignore[assignment]
        batch = history, state, slots, cu_seqlens_q, max_query_len, new_slots
        if is_compiling():
            out = _delta_net_op(list(tensors), *batch, self.op_key)
        else:
            out = _run(self.get_plan(), DeltaNetCall(*tensors, *batch))
        return with_failing_backward(out, *sources) if sources else out

    def _check_inputs(self, tensors: tuple[Tensor, ...]) -> None:
        spec, device, dtypes = self.spec, self._device, (self.spec.dtype,)
        q = tensors[0]
        check_tensor("q", q, ("tokens", spec.num_key_heads, spec.key_dim), dtypes, device)
        input_shapes = [(q.shape[0], spec.num_key_heads, width) for width in spec.input_widths()]
        shapes = *input_shapes, *spec.weight_shapes()
        for name, tensor, shape in zip(DeltaNetCall._fields, tensors, shapes, strict=False):
            check_tensor(name, tensor, shape, dtypes, device)

    def _check_states(
        self, history: Tensor, state: Tensor, slots: Tensor, cu_seqlens_q: Tensor, new_slots: Tensor
    ) -> None:
        device = self._device
        (history_shape, history_dtype), (state_shape, state_dtype) = self.spec.state_tensors(0)
        check_tensor("history", history, ("slots", *history_shape[1:]), (history_dtype,), device)
        check_tensor("state", state, (history.shape[0], *state_shape[1:]), (state_dtype,), device)
        if not (history.is_contiguous() and state.is_contiguous()):
            raise ValueError("history and state must be contiguous")
        check_tensor("slots", slots, ("seqs",), _INDEX_DTYPES, device)
        num_seqs = slots.shape[0]
        check_tensor("cu_seqlens_q", cu_seqlens_q, (num_seqs + 1,), _INDEX_DTYPES, device)
        check_tensor("new_slots", new_slots, (num_seqs,), _INDEX_DTYPES, device)


def _run(plan: Any, call: DeltaNetCall) -> Tensor:
    """Run the plan, unless the call is too empty for it."""
    num_tokens = call.q.shape[0]
    check_count("max_query_len", call.max_query_len, minimum=min(num_tokens, 1))
    if num_tokens == 0 or call.slots.shape[0] == 0 or call.state.shape[0] == 0:
        return call.q.new_zeros(num_tokens, plan.spec.num_value_heads, plan.spec.value_dim)
    return run_plan(plan, {}, *call)


@torch.library.custom_op("glowplug::delta_net", mutates_args=("history", "state"))
def _delta_net_op(
    inputs_and_weights: list[Tensor],
    history: Tensor,
    state: Tensor,
    slots: Tensor,
    cu_seqlens_q: Tensor,
    max_query_len: int,
    new_slots: Tensor,
    key: str,
) -> Tensor:
    plan, _ = resolve_key(key, state.device, [])
    batch = history, state, slots, cu_seqlens_q, max_query_len, new_slots
    return _run(plan, DeltaNetCall._make((*inputs_and_weights, *batch))).contiguous()


@_delta_net_op.register_fake
def _empty_result(
    inputs_and_weights: list[Tensor], history: Tensor, state: Tensor, *others: Any
) -> Tensor:
    q = inputs_and_weights[0]
    _, num_value_heads, _, value_dim = state.shape
    return q.new_empty(q.shape[0], num_value_heads, value_dim)
