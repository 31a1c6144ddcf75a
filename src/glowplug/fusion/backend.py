"""`Fusion`, the `torch.compile` back end."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from glowplug._util.checks import check_count, check_flag
from glowplug._util.messages import give_warning
from glowplug.errors import UnsupportedWarning
from glowplug.fusion.attention_quant import fuse_attention_quant
from glowplug.fusion.kinds import KINDS
from glowplug.fusion.norm_rope import fuse_norm_rope
from glowplug.fusion.provider import (
    rotary_dims_by_head_dim,
    set_up_attention,
    set_up_linears,
    set_up_sums,
)
from glowplug.fusion.report import FusionReport, Match
from glowplug.fusion.rewrite import rewrite
from glowplug.fusion.split.agreement import Agreement, keep_in_order
from glowplug.fusion.split.all_reduce_norm import fuse_all_reduce_norm
from glowplug.fusion.split.async_tp import fuse_async_tp
from glowplug.fusion.split.functional import adopt_functional_all_reduces
from glowplug.fusion.split.sequence_parallel import fuse_sequence_parallel
from glowplug.layers import Linear
from glowplug.parallel.exchange import Exchange, exchange_of
from glowplug.parallel.ranks import RankGroup

logger = logging.getLogger(__name__)


class Fusion:
    """A back end for `torch.compile` that fuses the small kernels around Glowplug's layers.

    Where a norm, a gate or attention computes the input of a quantizing `Linear`, one kernel does
    both, and the 16-bit result is never written. RoPE joins the write to the KV cache. The
    rewritten graph then goes to `backend`.

    Make the `Fusion` before calling `warm_up`: it sets up the model's `Linear` and `PagedAttention`
    layers so that their fused kernels are built too. If the model is split over ranks, all of them
    must make it, with the same arguments.

    Args:
        model: The module that will be compiled.
        rms_norm: Fuse RMSNorm, and the residual addition before it.
        silu_mul: Fuse `silu(gate) * up`.
        norm_rope: Fuse RoPE, the norms of q's and k's heads before it, and `PagedAttention.write`.
        attention_quant: Fuse the merge of attention's splits with the quantizer after it.
        all_reduce_norm: In a model that is split over ranks, make one op of a sum over them, the
            residual addition and the norm, with the quantizer that `rms_norm` has fused.
        sequence_parallel: Above a token threshold, have that op normalize only the rank's own
            tokens, between a reduce-scatter and an all-gather. It needs `all_reduce_norm`.
        async_tp: Above another threshold, run the products next to those collectives in chunks
            that overlap them. It needs `sequence_parallel`.
        group: The process group, if the model sums over it with torch's functional all-reduce. A
            model from `gp.hf.load` needs none.
        rotary_dim: How many values of a head RoPE rotates, if not all. Warmup cannot see that in
            the layers. A transformers model needs none, since its config tells.
        backend: The `torch.compile` back end for the rewritten graph, as a name or a callable.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The model has no `glowplug.Linear`, `rotary_dim` fits none of its heads, torch
            does not know `backend`, or the ranks have different arguments.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        rms_norm: bool = True,
        silu_mul: bool = True,
        norm_rope: bool = True,
        attention_quant: bool = True,
        all_reduce_norm: bool = True,
        sequence_parallel: bool = True,
        async_tp: bool = True,
        group: Any = None,
        rotary_dim: int | None = None,
        backend: str | Callable[..., Any] = "inductor",
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        switches = {
            "rms_norm": rms_norm,
            "silu_mul": silu_mul,
            "norm_rope": norm_rope,
            "attention_quant": attention_quant,
            "all_reduce_norm": all_reduce_norm,
            "sequence_parallel": sequence_parallel,
            "async_tp": async_tp,
        }
        self._given_exchange = None if group is None else Exchange.of(group)
        exchange = self._given_exchange or exchange_of(model)
        ranks = RankGroup(None) if exchange is None else exchange.ranks
        with ranks.together():
            self._kinds = tuple(kind for kind, is_on in switches.items() if check_flag(kind, is_on))
            self._compile = _find_backend(backend)
            if not any(isinstance(module, Linear) for module in model.modules()):
                raise ValueError(
                    f"{type(model).__name__} has no glowplug.Linear to fuse with; convert it first"
                )
            if rotary_dim is not None:
                rotary_dim = check_count("rotary_dim", rotary_dim)
            self._rotary_dims = rotary_dims_by_head_dim(model, rotary_dim)
        settings: dict[str, Any] = {kind: kind in self._kinds for kind in switches}
        # Inductor drops a collective whose result is unused, and some other back ends do not.
        settings["backend"] = backend if isinstance(backend, str) else "a callable"
        ranks.check_same(settings)
        self._agreement = Agreement()
        # By place in the model, so that compiling a place again does not count it again.
        self._matches: dict[Hashable, Match] = {}
        self._num_graphs = 0

        if any(isinstance(each, Linear) and each.spec.batch_invariant for each in model.modules()):
            message = (
                "not batch invariant: what Fusion does not fuse is left to torch.compile, which "
                "chooses its sums by the batch's size"
            )
            give_warning(message, UnsupportedWarning, stacklevel=2)
        set_up_linears(model, self._kinds)
        if norm_rope:
            set_up_attention(model, self._rotary_dims)
        self._leading_layer = None
        if all_reduce_norm and exchange is not None:
            self._leading_layer = set_up_sums(model, exchange.size if sequence_parallel else 1)

    @property
    def report(self) -> FusionReport:
        """What was fused and what was not, in all graphs that have been compiled so far."""
        matches = list(self._matches.values())
        return FusionReport(
            matches=tuple(match for match in matches if match.reason is None),
            skipped=tuple(match for match in matches if match.reason is not None),
            graphs=self._num_graphs,
        )

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        """Rewrite one graph and compile it. `torch.compile` calls this."""
        # The caches of AOTAutograd and Inductor key on the rewritten graph, so no hit skips this.
        matches: dict[Hashable, Match] = {}
        occurrences: Counter[Hashable] = Counter()
        for submodule in module.modules():
            if not isinstance(submodule, GraphModule):
                continue
            for place, match in self._rewrite(submodule.graph):
                # A loop that is unrolled puts one place into the graph several times.
                occurrences[place] += 1
                matches[place, occurrences[place]] = match
                logger.debug("%s at %s: %s", match.kind, match.layers, match.reason or "fused")
            submodule.recompile()
        self._agreement.check(module)
        compiled = self._compile(module, inputs, **settings)
        self._matches |= matches
        self._num_graphs += 1
        return compiled

    def _rewrite(self, graph: Graph) -> list[tuple[Hashable, Match]]:
        # `norm_rope` looks for the calls of attention that `attention_quant` replaces.
        matches = rewrite(graph, [kind for kind in self._kinds if kind in KINDS])
        if "norm_rope" in self._kinds:
            matches += fuse_norm_rope(graph, self._rotary_dims)
        if "attention_quant" in self._kinds:
            matches += fuse_attention_quant(graph)
        if "all_reduce_norm" in self._kinds:
            matches += self._fuse_sums(graph)
        keep_in_order(graph)
        return matches

    def _fuse_sums(self, graph: Graph) -> list[tuple[Hashable, Match]]:
        """These kinds come last, since their op takes over those that the other kinds have made."""
        if self._given_exchange is not None:
            adopt_functional_all_reduces(graph, self._given_exchange)
        matches, sites = fuse_all_reduce_norm(graph, self._leading_layer)
        if "sequence_parallel" in self._kinds:
            split_matches, sites = fuse_sequence_parallel(sites)
            matches += split_matches
            if "async_tp" in self._kinds:
                matches += fuse_async_tp(sites)
        return matches

    def reset(self) -> None:
        """Drop Inductor's CUDA graphs along with their code. `torch.compiler.reset` calls this."""
        if self._compile is _compile_with_inductor and torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


def _find_backend(backend: object) -> Callable[..., Any]:
    if callable(backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a callable, got {type(backend).__name__}")
    if backend == "inductor":
        return _compile_with_inductor
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(f"backend must be one of torch.compile's back ends, got {backend!r}")
    return torch._dynamo.lookup_backend(backend)


def _compile_with_inductor(
    module: GraphModule, inputs: Any, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """Turn `mode` and `options` into Inductor's config, as `torch.compile` does for Inductor."""
    from torch import _inductor as inductor

    config: dict[str, Any] = {}
    if mode:
        config |= inductor.list_mode_options(mode)
    if options:
        for name, value in options.items():
            config[name.replace("-", "_")] = value
    return inductor.compile(module, inputs, config)
