"""Gated DeltaNet: linear attention with a recurrent state of fixed size for each sequence.

For each token and value head:

1. q, k and v pass through a short causal convolution of each channel, and then SiLU.
2. q and k are scaled to length 1, and q again by `key_dim ** -0.5`.
3. The state `S: [key_dim, value_dim]` decays by `exp(-exp(a_log) * softplus(a + dt_bias))`.
4. The delta rule moves what S recalls for k towards v: `S += outer(k, sigmoid(b) * (v - k @ S))`.
5. The result is `rms_norm(q @ S) * norm * silu(z)`.
"""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.checks import check_count, check_dtype, check_flag, check_positive
from glowplug.ops.base import Buffers, Op
from glowplug.ops.limits import Limits
from glowplug.ops.samples import CallSize, RandomTensors, Sample
from glowplug.ops.spec import Spec

# Added to the squared length of q and of k, before they are divided by its root.
UNIT_LENGTH_EPS = 1e-6
# A typical step with up to this many tokens is a decode batch.
_LARGEST_DECODE_BATCH = 256
# A prefill rounds to 16 bits at more places than a product does.
_TOLERANCE = 2e-2


@dataclass(frozen=True)
class DeltaNetSpec(Spec):
    """Describes a `GatedDeltaNet` layer, for `warm_up` and `select`.

    Args:
        num_key_heads: The number of query and key heads.
        num_value_heads: The number of value heads: a multiple of `num_key_heads`.
        key_dim: The size of each query and key head.
        value_dim: The size of each value head.
        conv_size: How many tokens the convolution sees, the new one included.
        eps: The epsilon of the output's RMS norm.
        dtype: The dtype of the inputs, the weights and the result, or its name.
        batch_invariant: A token's result has the same bits in any batch.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A field is out of range, or `num_key_heads` does not divide `num_value_heads`.
    """

    op = "delta_net"
    fields_not_in_str = ("dtype", "conv_size", "eps")

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    _: KW_ONLY
    conv_size: int = 4
    eps: float = 1e-6
    batch_invariant: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        self._check(check_count, "num_key_heads", "num_value_heads", "key_dim", "value_dim")
        if self.num_value_heads % self.num_key_heads != 0:
            raise ValueError(
                f"num_value_heads ({self.num_value_heads}) must be a multiple of num_key_heads "
                f"({self.num_key_heads})"
            )
        object.__setattr__(self, "conv_size", check_count("conv_size", self.conv_size, minimum=2))
        self._check(check_positive, "eps")
        self._check(check_dtype, "dtype")
        self._check(check_flag, "batch_invariant")

    @property
    def group_size(self) -> int:
        """The number of value heads per key head."""
        return self.num_value_heads // self.num_key_heads

    @property
    def conv_channels(self) -> int:
        """The width of q, k and v together."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    def input_widths(self) -> tuple[int, ...]:
        """Return how many values of q, k, v, z, b and a belong to one key head."""
        values, gates = self.group_size * self.value_dim, self.group_size
        return self.key_dim, self.key_dim, values, values, gates, gates

    def weight_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Return the shapes of `conv`, `a_log`, `dt_bias` and `norm`."""
        heads = (self.num_value_heads,)
        return (self.conv_channels, self.conv_size), heads, heads, (self.value_dim,)

    def state_tensors(self, num_slots: int) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
        """Return the shape and dtype of the history and of the state. A new sequence has zeros.

        The history holds the convolution's last inputs, oldest first. Each value head has its own
        copy of its key head's q and k, followed by its v. So a kernel can update one head in place
        while it reads another.
        """
        heads = num_slots, self.num_value_heads
        history = *heads, self.conv_size - 1, 2 * self.key_dim + self.value_dim
        return (history, self.dtype), ((*heads, self.key_dim, self.value_dim), torch.float32)

    def limits_of_call(self, *inputs: Any) -> Limits:
        call = DeltaNetCall(*inputs)
        return Limits(max_tokens=len(call.q), max_seqs=len(call.slots), max_seq_len=1)

    def __str__(self) -> str:
        keys, values = (self.num_key_heads, self.key_dim), (self.num_value_heads, self.value_dim)
        name = "delta_net {}x{}/{}x{}".format(*keys, *values)
        return f"{name} batch-invariant" if self.batch_invariant else name


class DeltaNetCall(NamedTuple):
    """The arguments of one call. `GatedDeltaNet.forward` describes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    z: Tensor
    b: Tensor
    a: Tensor
    conv: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm: Tensor
    history: Tensor
    state: Tensor
    slots: Tensor
    cu_seqlens_q: Tensor
    max_query_len: int
    new_slots: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that have a row for each token."""
        return self.q, self.k, self.v, self.z, self.b, self.a

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return self.conv, self.a_log, self.dt_bias, self.norm


class DeltaNetPlan(Protocol):
    def run(self, buffers: Buffers, /, *call: Any) -> Tensor:
        """Take the fields of a `DeltaNetCall`, and return `[tokens, num_value_heads, value_dim]`.

        The call has at least one token, sequence and slot. The plan updates its history and state.
        """
        ...


def reference(spec: DeltaNetSpec, call: DeltaNetCall) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result in float32, and updated copies of the history and the state.

    It takes one token at a time, and reads the batch's metadata on the host.
    """
    num_tokens, heads = len(call.q), spec.num_value_heads
    sizes = [spec.key_dim, spec.key_dim, spec.value_dim]

    def by_value_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return `[rows, heads, 2 * key_dim + value_dim]` in float32."""
        q, k = (each.reshape(len(each), -1, spec.key_dim) for each in (q, k))
        q, k = (each.repeat_interleave(spec.group_size, dim=1) for each in (q, k))
        return torch.cat([q, k, v.reshape(len(v), heads, -1)], dim=-1).float()

    key_channels = spec.num_key_heads * spec.key_dim
    taps = by_value_head(*call.conv.T.tensor_split([key_channels, 2 * key_channels], dim=1))
    inputs = by_value_head(call.q, call.k, call.v)
    z = call.z.reshape(num_tokens, heads, -1).float()
    beta = call.b.reshape(num_tokens, heads).float().sigmoid()
    step_size = F.softplus(call.a.reshape(num_tokens, heads).float() + call.dt_bias.float())
    decay = torch.exp(-call.a_log.float().exp() * step_size)

    out = torch.zeros_like(z)
    new_history, new_state = call.history.clone(), call.state.clone()
    starts, valid_slots = call.cu_seqlens_q.tolist(), range(len(call.state))
    slot_pairs = zip(call.slots.tolist(), call.new_slots.tolist(), strict=True)
    for seq, (slot, new_slot) in enumerate(slot_pairs):
        tokens = range(starts[seq], starts[seq + 1])
        if slot not in valid_slots or not tokens:
            continue
        history, state = call.history[slot].transpose(0, 1).float(), call.state[slot]
        for token in tokens:
            window = torch.cat([history, inputs[token, None]])
            history = window[1:]
            q, k, v = F.silu((window * taps).sum(0)).split(sizes, dim=-1)
            q, k = (x / (x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).sqrt() for x in (q, k))
            state = state * decay[token, :, None, None]
            correction = beta[token, :, None] * (v - (k[:, :, None] * state).sum(1))
            state = state + k[:, :, None] * correction[:, None, :]
            out[token] = (q[:, :, None] * state).sum(1) * spec.key_dim**-0.5
        if new_slot in valid_slots:
            new_history[new_slot], new_state[new_slot] = history.transpose(0, 1), state
    out = out / (out.square().mean(-1, keepdim=True) + spec.eps).sqrt()
    return out * call.norm.float() * F.silu(z), new_history, new_state


def random_states(
    spec: DeltaNetSpec, num_slots: int, random: RandomTensors
) -> tuple[Tensor, Tensor]:
    """Return a history and a state such as earlier calls may have left."""
    history, state = (random.normal(*s, dtype=t) for s, t in spec.state_tensors(num_slots))
    q_and_k = history.unflatten(1, (spec.num_key_heads, -1))[..., : 2 * spec.key_dim]
    q_and_k[:, :, 1:] = q_and_k[:, :, :1].clone()
    return history, state * spec.key_dim**-0.5


class DeltaNetOp(Op[DeltaNetSpec]):
    spec_type = DeltaNetSpec
    plan_type = DeltaNetPlan
    sizes_key = "batches"

    def sample_inputs(
        self, spec: DeltaNetSpec, size: CallSize, random: RandomTensors
    ) -> DeltaNetCall:
        """The new states go to slots of their own, so that the call can be repeated."""
        dtype, rows = spec.dtype, (size.total_tokens, spec.num_key_heads)
        q, k, v, z, b, a = (random.normal(*rows, n, dtype=dtype) for n in spec.input_widths())
        conv, a_log, dt_bias, norm = (random.normal(*s, dtype=dtype) for s in spec.weight_shapes())
        history, state = random_states(spec, 2 * size.seqs, random)
        slots, new_slots = random.normal(2 * size.seqs).argsort().int().chunk(2)
        seq_numbers = torch.arange(size.seqs + 1, dtype=torch.int32, device=random.device)
        return DeltaNetCall(
            *(q, k, v, z, b, a),
            conv=conv * spec.conv_size**-0.5,
            # The heads remember from a few tokens to a few hundred.
            a_log=a_log - 3,
            dt_bias=dt_bias,
            norm=norm,
            history=history,
            state=state,
            slots=slots,
            cu_seqlens_q=seq_numbers * size.tokens,
            max_query_len=size.tokens,
            new_slots=new_slots,
        )

    def reference(self, sample: Sample[DeltaNetSpec], rows: Tensor, quantized: bool) -> Tensor:
        out, _history, _state = reference(sample.spec, sample.inputs)
        return out[rows]

    def tolerance(self, quantized: bool) -> float:
        return _TOLERANCE

    def specs_to_check(self, dtype: torch.dtype) -> list[DeltaNetSpec]:
        return [DeltaNetSpec(1, 2, key_dim=128, value_dim=128, dtype=dtype)]

    def sizes_to_check(self, route_starts: Iterable[int]) -> list[CallSize]:
        """Return a decode, and a prefill that ends within its second chunk."""
        return [CallSize(seqs=3, tokens=1, context=1), CallSize(seqs=1, tokens=70, context=70)]

    def check_other_methods(self, layer: Any, sample: Sample[DeltaNetSpec]) -> None:
        """Compare the history and the state that the sample's call has stored."""
        call = sample.inputs
        _, history, state = reference(sample.spec, call)
        if not call.history.equal(history):
            raise RuntimeError("the call stored a wrong history of the convolution")
        errors = (call.state - state).flatten(2).norm(dim=2) / state.flatten(2).norm(dim=2)
        error = errors.max().item()
        # Written so that an error of NaN fails too.
        if not error <= _TOLERANCE:
            raise RuntimeError(f"wrong state: error {error:.3g}, where {_TOLERANCE} is allowed")

    def parse_size(self, entry: Any) -> CallSize:
        """The work does not depend on a sequence's earlier tokens, so a size does not give them."""
        match entry:
            case [seqs, tokens]:
                return CallSize(seqs=seqs, tokens=tokens, context=tokens)
        raise ValueError("a batch must be [sequences, new tokens]")

    def typical_size(self, num_tokens: int) -> CallSize:
        """A few tokens are a decode batch, and many are the prefill of one prompt."""
        if num_tokens <= _LARGEST_DECODE_BATCH:
            return CallSize(seqs=num_tokens, tokens=1, context=1)
        return CallSize(seqs=1, tokens=num_tokens, context=num_tokens)

    def count_bytes(self, sample: Sample[DeltaNetSpec]) -> int:
        """Half of the sample's slots are read, and the other half are written."""
        call = sample.inputs
        tensors = *call.inputs, *call.weights, call.history, call.state
        output_bytes = call.z.nbytes
        return sum(tensor.nbytes for tensor in tensors) + output_bytes

    def count_flops(self, sample: Sample[DeltaNetSpec]) -> int:
        """Each token reads the state with k and with q, and adds an outer product to it."""
        spec = sample.spec
        state_size = spec.num_value_heads * spec.key_dim * spec.value_dim
        return sample.size.total_tokens * 3 * 2 * state_size
