"""A decoder block: what it computes between its layers, and the values that one call passes.

A block is no `Op`. It is made of layers that each select a back end of their own, and its kernels
do the work between them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug._util.checks import check_choice, check_count, check_flag, check_positive
from glowplug.ops.attention import AttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.gemm import GemmSpec
from glowplug.ops.moe import MoeSpec, check_act_fn
from glowplug.parallel.tokens import TokenSplit

NORMS = ("rms", "rms_float32", "rms_plus_one")
ROPES = ("half", "interleaved", "none")
MLP_ACT_FNS = ("silu", "gelu", "gelu_tanh")


@dataclass(frozen=True, kw_only=True)
class BlockFeatures:
    """What a decoder block computes between its layers. The defaults describe Llama's.

    Biases, windows, sinks and the experts' activation belong to the layers.

    Attributes:
        norm: The kind of all its RMS norms. "rms" rounds the normalized row to the activations'
            dtype before it applies the weight. "rms_float32" rounds only at the end, as gpt-oss
            does. "rms_plus_one" does the same with `1 + weight`, as Gemma does.
        norm_eps: Added to a row's mean square.
        post_norms: The outputs of attention and of the MLP are normalized too, as in Gemma 2.
        qk_norm: Each head of q and k is normalized before RoPE, as in Qwen3.
        v_norm: Each head of v is normalized too, with no weight, as in Gemma 4. It needs `qk_norm`.
        k_is_v: There is no product for v, which is k before its norm and RoPE, as in Gemma 4.
        rope: "half" pairs value `i` of a head with value `i + rotary_dim / 2`. "interleaved" pairs
            neighbours. "none" leaves q and k as they are.
        rotary_dim: How many leading values of each head are rotated. None means all.
        act_fn: The activation of a dense MLP: "silu", "gelu" or "gelu_tanh".
        residual_scale: Multiplies the outputs of attention and of the MLP, as in Granite.
        scales_stream: At its end, the block multiplies the residual stream by a tensor of one
            value, as in Gemma 4.
        renormalize: A token's routing weights are a softmax over its chosen experts, and so sum
            to 1. Otherwise the softmax is over all experts.

    Raises:
        TypeError, ValueError: A field has a wrong type or value.
    """

    norm: str = "rms"
    norm_eps: float = 1e-6
    post_norms: bool = False
    qk_norm: bool = False
    rope: str = "half"
    rotary_dim: int | None = None
    act_fn: str = "silu"
    residual_scale: float = 1.0
    renormalize: bool = True
    v_norm: bool = False
    k_is_v: bool = False
    scales_stream: bool = False

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "norm": check_choice("norm", self.norm, NORMS),
            "norm_eps": check_positive("norm_eps", self.norm_eps),
            "rope": check_choice("rope", self.rope, ROPES),
            "act_fn": check_choice("act_fn", check_act_fn("act_fn", self.act_fn), MLP_ACT_FNS),
            "residual_scale": check_positive("residual_scale", self.residual_scale),
        }
        for name in ("post_norms", "qk_norm", "renormalize", "v_norm", "k_is_v", "scales_stream"):
            checked[name] = check_flag(name, getattr(self, name))
        if self.v_norm and not self.qk_norm:
            raise ValueError("v_norm applies only with qk_norm")
        if self.rotary_dim is not None:
            rotary_dim = checked["rotary_dim"] = check_count("rotary_dim", self.rotary_dim)
            if rotary_dim % 2:
                raise ValueError(f"rotary_dim must be even, got {rotary_dim}")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def rotated_dim(self, head_dim: int) -> int:
        """Return how many values of a head of this size are rotated."""
        if self.rope == "none":
            return 0
        return head_dim if self.rotary_dim is None else self.rotary_dim


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """A decoder block without its tensors.

    Attributes:
        qkv: q, k and v, or one layer that holds them in that order. With `k_is_v`, only q and k.
        gate_up: For a dense MLP, gate and up, or one layer that holds them in that order.
        down: For a dense MLP, its last product.
        moe: The experts that take the place of a dense MLP.
        attention_ranks: Over how many ranks the result of `output` is summed. The layers' specs
            are those of one rank.
        mlp_ranks: The same for `down` or `moe`.

    Raises:
        ValueError: The layers do not fit together.
    """

    features: BlockFeatures
    qkv: tuple[GemmSpec, ...]
    attention: AttentionSpec
    output: GemmSpec
    gate_up: tuple[GemmSpec, ...] = ()
    down: GemmSpec | None = None
    moe: MoeSpec | None = None
    attention_ranks: int = 1
    mlp_ranks: int = 1

    def __post_init__(self) -> None:
        for name in ("attention_ranks", "mlp_ranks"):
            object.__setattr__(self, name, check_count(name, getattr(self, name)))
        is_dense = bool(self.gate_up) and self.down is not None and self.moe is None
        is_sparse = not self.gate_up and self.down is None and self.moe is not None
        if not (is_dense or is_sparse):
            raise ValueError("a block needs either gate_up and down, or a router and moe")
        if len({layer.dtype for layer in self.layers}) > 1:
            raise ValueError("the layers of a block must have one dtype")
        if len({layer.batch_invariant for layer in self.layers}) > 1:
            raise ValueError("either all layers of a block must be batch_invariant, or none")
        self._check_attention_sizes()
        self._check_feed_forward_sizes()

    def _check_attention_sizes(self) -> None:
        head_dim = self.attention.head_dim
        q_size = self.attention.num_heads * head_dim
        _check_parts("qkv", self.qkv, rows=self.qkv_sizes, k=self.hidden_size)
        if self.output.k != q_size:
            raise ValueError(f"output must take {q_size} inputs, got {self.output.k}")
        rotated = self.features.rotated_dim(head_dim)
        if rotated > head_dim or rotated % 2:
            raise ValueError(f"RoPE cannot rotate {rotated} values of a head of {head_dim}")

    def _check_feed_forward_sizes(self) -> None:
        hidden_size = self.hidden_size
        if self.down is not None:
            _check_parts("gate_up", self.gate_up, rows=(self.down.k, self.down.k), k=hidden_size)
            if self.down.n != hidden_size:
                raise ValueError(f"down must give {hidden_size} outputs, got {self.down.n}")
        if self.moe is not None:
            if self.moe.hidden_size != hidden_size:
                raise ValueError(f"moe must take {hidden_size} inputs, got {self.moe.hidden_size}")
            if self.moe.top_k > self.num_routed_experts:
                raise ValueError(
                    f"a router cannot choose {self.moe.top_k} of {self.num_routed_experts} experts"
                )

    @property
    def layers(self) -> tuple[GemmSpec | AttentionSpec | MoeSpec, ...]:
        """The specs of all its layers, in the order that they run."""
        layers = (*self.qkv, self.attention, self.output, *self.gate_up, self.down, self.moe)
        return tuple(layer for layer in layers if layer is not None)

    @property
    def qkv_sizes(self) -> tuple[int, ...]:
        """The widths of q, k and, if it has a product of its own, v."""
        attention = self.attention
        q_size = attention.num_heads * attention.head_dim
        kv_size = attention.num_kv_heads * attention.head_dim
        return (q_size, kv_size) if self.features.k_is_v else (q_size, kv_size, kv_size)

    @property
    def hidden_size(self) -> int:
        return self.output.n

    @property
    def ranks(self) -> int:
        """Over how many ranks the block is split, in whole or in part."""
        return max(self.attention_ranks, self.mlp_ranks)

    @property
    def num_routed_experts(self) -> int:
        """The number of experts that the router chooses from, over all ranks. 0 if it is dense."""
        if self.moe is None:
            return 0
        return self.moe.num_experts if self.moe.global_experts is None else self.moe.global_experts

    @property
    def dtype(self) -> torch.dtype:
        return self.attention.dtype

    @property
    def batch_invariant(self) -> bool:
        return self.attention.batch_invariant

    def __str__(self) -> str:
        feed_forward = "dense" if self.moe is None else "moe"
        return f"block {self.hidden_size} {feed_forward}, {self.attention}"


def _check_parts(name: str, parts: tuple[GemmSpec, ...], rows: tuple[int, ...], k: int) -> None:
    """Raise unless `parts` have these numbers of rows, or are one layer that has them all."""
    found = [(part.n, part.k) for part in parts]
    separate = [(n, k) for n in rows]
    if found not in (separate, [(sum(rows), k)]):
        raise ValueError(f"{name} must be {separate}, or those joined in one layer; got {found}")


class Batch(NamedTuple):
    """Where the tokens of one step lie in the KV cache. It is the same for every block.

    Attributes:
        slots: int32 or int64 `[tokens]`, as for `PagedAttention.write`.
        page_table: int32 `[seqs, width]`: each sequence's pages, in order.
        seq_lens: int32 `[seqs]`: each sequence's length, counting its new tokens.
        cu_seqlens_q: int32 `[seqs + 1]`: where each sequence's new tokens start, and the last ends.
        max_query_len: An upper bound on any one sequence's new tokens: 1 for a decode batch.
    """

    slots: Tensor
    page_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    max_query_len: int

    @property
    def lookahead(self) -> Tensor | None:
        """What `with_lookahead` was given, or None if attention is causal."""
        return None

    def with_lookahead(self, lookahead: Tensor | None) -> "Batch":
        """Return the batch with a lookahead, for blocks whose attention is `bidirectional`.

        Args:
            lookahead: int32 `[tokens]`, as for `PagedAttention.forward`. It is no item of the
                tuple, which still unpacks into five values.
        """
        if lookahead is None:
            return Batch(*self)
        batch = _BatchWithLookahead(*self)
        batch.lookahead = lookahead
        return batch


class _BatchWithLookahead(Batch):
    # In the place of the property, so that an instance can set it.
    lookahead: Tensor | None = None

    def _replace(self, **changes: Any) -> Any:
        return Batch(*self)._replace(**changes).with_lookahead(self.lookahead)


class Rotation(NamedTuple):
    """RoPE's angles for the tokens of one step.

    Attributes:
        cos: `[tokens, rotary_dim / 2]`, in the activations' dtype: one angle for each pair.
        sin: The same.
    """

    cos: Tensor
    sin: Tensor


class Norm(NamedTuple):
    """An RMS norm: its `weight: [width]` in the activations' dtype, and one of `NORMS`."""

    weight: Tensor
    kind: str
    eps: float


class Branch(NamedTuple):
    """The output of attention or of an MLP, before it is added to the residual stream.

    Its value is `scale * norm(sum of the parts)`. Each step rounds to the activations' dtype.

    Attributes:
        parts: `[count, tokens, width]`, in float32 or the activations' dtype: the splits of a
            split-K product, or a token's experts, or the whole result as one part.
        stream_scale: `[1]`, in the activations' dtype. It multiplies the stream, once the branch
            has been added.
    """

    parts: Tensor
    norm: Norm | None = None
    scale: float = 1.0
    stream_scale: Tensor | None = None


class SplitBranch(NamedTuple):
    """A `Branch` under sequence parallelism.

    It and the stream that it belongs to hold only this rank's `split.chunk` rows.
    """

    parts: Tensor
    norm: Norm | None
    scale: float
    split: TokenSplit
    stream_scale: Tensor | None = None


class Residual(NamedTuple):
    """The residual stream between two blocks. Start one with `Residual(embeddings)`.

    A fused block leaves its last addition to the next block's first kernel. So `hidden` alone is
    not the stream's value: `DecoderBlock.finish` gives that.

    Attributes:
        hidden: `[tokens, hidden_size]`, or with a `SplitBranch` only this rank's rows of that.
        pending: What is still to be added to it, if anything.
    """

    hidden: Tensor
    pending: Branch | SplitBranch | None = None


class Router(NamedTuple):
    """A router's `weight: [experts, hidden_size]` and `bias: [experts]`, in the layers' dtype."""

    weight: Tensor
    bias: Tensor | None


class BlockTensors(NamedTuple):
    """All that a block holds: the buffers of its layers, its norms and its router."""

    attention_norm: Norm
    qkv: tuple[Buffers, ...]
    q_norm: Norm | None
    k_norm: Norm | None
    attention: Buffers
    output: Buffers
    attention_post_norm: Norm | None
    mlp_norm: Norm
    gate_up: tuple[Buffers, ...]
    down: Buffers | None
    router: Router | None
    moe: Buffers | None
    mlp_post_norm: Norm | None
    stream_scale: Tensor | None = None

    def plain(self) -> list[Tensor]:
        """Return the tensors that belong to no layer: norms, router and stream scale."""
        norms = (
            self.attention_norm,
            self.q_norm,
            self.k_norm,
            self.attention_post_norm,
            self.mlp_norm,
            self.mlp_post_norm,
        )
        tensors = [norm.weight for norm in norms if norm is not None]
        if self.router is not None:
            tensors += [tensor for tensor in self.router if tensor is not None]
        if self.stream_scale is not None:
            tensors.append(self.stream_scale)
        return tensors
