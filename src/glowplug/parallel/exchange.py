"""The collectives that the ranks of a split model make while it runs."""

from collections.abc import Callable
from typing import Any, NoReturn, Self
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from glowplug.parallel.messages import as_bytes
from glowplug.parallel.ranks import RankGroup

# A custom op takes only tensors and plain values, so it finds its `Exchange` here by key.
_exchanges: "WeakValueDictionary[str, Exchange]" = WeakValueDictionary()


class Exchange:
    """Sums and gathers tensors over the ranks that one model is split among. Get one from `of`.

    Every rank must make the same calls in the same order, with tensors of the same shape. Each
    then gets the same bits. Meta tensors only get their shapes, with no communication.

    A module whose result is only this rank's term of a sum has the attribute `sum_over`. That is
    the exchange over which its `forward` adds the terms up. A layer that gathers its result in
    place of such a sum has `gather_over`.

    Attributes:
        ranks: The same ranks, to exchange JSON and to fail together.
        in_rank_order: Terms are added in the order of the ranks, so that a sum does not depend on
            where in the tensor it lies. Batch invariance needs that.
        key: What `exchange_for` finds it by.
    """

    def __init__(self, group: Any, key: str, *, in_rank_order: bool) -> None:
        self.ranks = RankGroup(group)
        self.group = group
        self.rank = self.ranks.rank
        self.size = self.ranks.size
        self.in_rank_order = in_rank_order
        self.key = key

    @classmethod
    def of(cls, group: Any, *, in_rank_order: bool = False) -> "Exchange":
        """Return the exchange of a process group. Equal arguments give the same object."""
        size = RankGroup(group).size
        # Any two terms have the same sum in either order.
        in_rank_order = in_rank_order and size > 2
        key = f"{group.group_name}/{size}" + ("/in-rank-order" if in_rank_order else "")
        exchange = _exchanges.get(key)
        if exchange is None or exchange.group is not group:
            exchange = _exchanges[key] = cls(group, key, in_rank_order=in_rank_order)
        return exchange

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model runs on the same ranks."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model that is split over ranks cannot be pickled")

    def all_reduce(self, term: Tensor) -> Tensor:
        """Return the sum of all ranks' terms. `term` may be overwritten."""
        if torch.compiler.is_compiling() or term.requires_grad:
            return _all_reduce(term, self.key)
        if self.in_rank_order:
            return sum_of_parts(self.all_gather(term))
        total = term.contiguous()
        self.ranks.wait(self._start(dist.all_reduce, total))
        return total

    def all_gather(self, own: Tensor) -> Tensor:
        """Return all ranks' tensors as `[size, *own.shape]`."""
        if torch.compiler.is_compiling() or own.requires_grad:
            return _all_gather(own, self.key)
        gathered, work = self.start_all_gather(own)
        self.ranks.wait(work)
        return gathered

    def start_all_gather(self, own: Tensor) -> tuple[Tensor, Any]:
        """Begin `all_gather`. Return its result, and what to give `ranks.wait` before using it."""
        gathered = own.new_empty((self.size, *own.shape))
        if not _has_values(own):
            return gathered, None
        # As bytes, since a back end may not know the dtype, such as FP8.
        return gathered, self.ranks.start(_all_gather_single(), as_bytes(gathered), as_bytes(own))

    def start_all_gather_in_place(self, parts: Tensor) -> Any:
        """Begin to fill contiguous bytes `[size, n]`, of which each rank has its own row."""
        return self._start(_all_gather_single(), parts.view(-1), parts[self.rank])

    def reduce_scatter(self, terms: Tensor) -> Tensor:
        """Return the sum of all ranks' `terms[self.rank]`, in parts. `terms` is `[size, ...]`.

        The caller adds the parts up, as `sum_of_parts` does. There is one, or with `in_rank_order`
        one for each rank.
        """
        terms = terms.contiguous()
        if self.in_rank_order:
            parts = torch.empty_like(terms)
            work = self._start(dist.all_to_all_single, parts, terms)
        else:
            parts = torch.empty_like(terms[:1])
            work = self._start(_reduce_scatter_single(), parts.view(-1), terms.view(-1))
        self.ranks.wait(work)
        return parts

    def _start(self, collective: Callable[..., Any], result: Tensor, *others: Tensor) -> Any:
        return self.ranks.start(collective, result, *others) if _has_values(result) else None


def exchange_for(key: str) -> Exchange:
    """Return the exchange that has this `key`."""
    return _exchanges[key]


def exchange_of(model: nn.Module) -> Exchange | None:
    """Return the exchange of a model that is split over ranks, or None if it is whole."""
    for module in model.modules():
        exchange = vars(module).get("sum_over") or vars(module).get("gather_over")
        if isinstance(exchange, Exchange):
            return exchange
    return None


def sum_of_parts(parts: Tensor) -> Tensor:
    """Add up `[count, ...]` in order and in float32, as the kernels that take parts do."""
    if parts.shape[0] == 1:
        return parts[0]
    total = parts[0].to(torch.float32, copy=True)
    for part in parts[1:]:
        total += part
    return total.to(parts.dtype)


# torch 2.14 has renamed these two, and warns of the old names. A build of torch without
# `torch.distributed` has neither name, so they are looked up only when they are used.
def _all_gather_single() -> Callable[..., Any]:
    return getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def _reduce_scatter_single() -> Callable[..., Any]:
    return getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() > 0


# Neither op reads `after`. It lets a graph say which collective must come first.
@torch.library.custom_op("glowplug::all_reduce", mutates_args=())
def _all_reduce(term: Tensor, key: str, after: Tensor | None = None) -> Tensor:
    copy = term.detach().clone(memory_format=torch.contiguous_format)
    return exchange_for(key).all_reduce(copy)


@_all_reduce.register_fake
def _(term: Tensor, key: str, after: Tensor | None = None) -> Tensor:
    return term.new_empty(term.shape)


@torch.library.custom_op("glowplug::all_gather", mutates_args=())
def _all_gather(own: Tensor, key: str, after: Tensor | None = None) -> Tensor:
    return exchange_for(key).all_gather(own.detach())


@_all_gather.register_fake
def _(own: Tensor, key: str, after: Tensor | None = None) -> Tensor:
    return own.new_empty((exchange_for(key).size, *own.shape))


# `torch.compile` traces the backward pass even if it never runs, so the error has to be an op.
@torch.library.custom_op("glowplug::no_gradient_over_ranks", mutates_args=())
def no_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Stands for the gradient of a collective's input, and raises if it is computed."""
    raise RuntimeError("a model that is split over ranks gives no gradients")


def _save_input_type(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.dtype = list(inputs[0].shape), inputs[0].dtype


def _refuse_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return no_gradient(gradient, ctx.shape, ctx.dtype), None, None


no_gradient.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))
_all_reduce.register_autograd(_refuse_backward, setup_context=_save_input_type)
_all_gather.register_autograd(_refuse_backward, setup_context=_save_input_type)
