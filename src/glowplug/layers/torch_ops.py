"""`TorchOps`: runs the products and sums of plain torch code on batch-invariant kernels.

cuBLAS and torch's reductions choose how to split their work by the number of rows, so a row's last
bits depend on its batch. A model's norms, routers and dense linear layers use both. Replacing the
operators, and not the modules, works for any class of norm or router, and leaves the parameters as
they are: tied, trainable and saved as before.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from glowplug._util.checks import dtype_name
from glowplug._util.messages import give_warning
from glowplug.backends.base import Refusal
from glowplug.backends.providers import WarmupProvider
from glowplug.backends.units import WarmupUnit
from glowplug.errors import UnsupportedWarning
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.layers.base import Layer
from glowplug.ops.limits import Limits
from glowplug.ops.torch_ops import TorchOpsPlan, TorchOpsSpec
from glowplug.selection import Selection, select_on

# Parts of the names of torch's operators that add up many values.
_ADDING_NAMES = ("sum", "mean", "prod", "norm", "softmax", "attention", "conv", "var", "std")
_PRODUCT_ENDINGS = ("mm", "mv", "dot")
_OTHER_SUMS = ("index_add", "scatter_add", "scatter_reduce", "index_reduce", "embedding_bag")
# These match one of the above, and add nothing.
_LOOKALIKES = ("normal", "convert_element_type")
# Sums are formed in float32, which holds every value of these.
_SUMMED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _TorchOpsProvider(WarmupProvider):
    def get_unit_within(
        self, module: "TorchOps", limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit:
        return module.select(meta).warmup_unit(limits)


class TorchOps(nn.Module):
    """Holds no tensors. It is a module so that `warm_up` finds it in its model.

    Args:
        layer: Any layer of the model, whose dtype, device, back ends and `strict` it follows.
    """

    b12x_warmup_provider = _TorchOpsProvider()

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        # In a tuple, so that the layer does not become a child, with a second name.
        self._layers = (layer,)
        self._reported: set[str] = set()

    @property
    def layer(self) -> Layer:
        return self._layers[0]

    def select(self, meta: Runtime | None = None) -> Selection:
        """Select for the layer's present device. `meta` stands in for the meta device."""
        layer = self.layer
        runtime = meta if meta and layer.device.type == "meta" else runtime_for(layer.device)
        return select_on(TorchOpsSpec(dtype=layer.dtype), runtime, layer.requested_backend)

    def replacing(self) -> AbstractContextManager[Any]:
        """Return a context in which this thread's products and sums are batch invariant."""
        return _Replacements(self)

    def report(self, cause: str) -> None:
        """Warn once for each cause that results may depend on the batch. If strict, raise."""
        message = f"not batch invariant: {cause}"
        if self.layer.strict:
            raise ValueError(f"strict=True, and this is {message}")
        if cause not in self._reported:
            give_warning(message, UnsupportedWarning, stacklevel=2)
            self._reported.add(cause)


class _Replacements(TorchDispatchMode):
    """Sees each operator after autograd has recorded it, so gradients are still torch's.

    Each method takes the arguments of the operator that it replaces, or raises `Refusal`.
    """

    # On entry, a mode pushes torch's process-wide "in a mode" flags on stacks of its own. If
    # threads left in another order than they entered, the flags would stay set, which can turn
    # `torch.compile` off for good. So all instances share one mode's stacks.
    _shared_stacks = vars(TorchDispatchMode())
    _stacks_lock = threading.Lock()

    def __init__(self, owner: TorchOps) -> None:
        super().__init__()
        vars(self).update(self._shared_stacks)
        self._owner = owner

    def __enter__(self) -> Self:
        with self._stacks_lock:
            return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        with self._stacks_lock:
            super().__exit__(*exception)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(op):
            # Without autograd, as in inference mode, `linear` and the like arrive whole.
            with self:
                return op.decompose(*args, **kwargs)
        replacement = _REPLACEMENTS.get(op)
        is_affected = replacement is not None or _adds_up(op) or _accumulates(op, args)
        if is_affected and _has_floats_to_round(args):
            try:
                if replacement is None:
                    raise Refusal("Glowplug has no kernel to put in its place")
                if any(isinstance(each, Tensor) and each.layout != torch.strided for each in args):
                    raise Refusal("it has a sparse operand")
                return replacement(self, *args, **kwargs)
            except Refusal as refusal:
                self._owner.report(f"the model calls torch's {op}: {refusal}")
        return op(*args, **kwargs)

    def _plan_for(self, x: Tensor) -> TorchOpsPlan:
        device = self._owner.layer.device
        if x.device != device:
            raise Refusal(f"it runs on {x.device}, and the model on {device}")
        return cast(TorchOpsPlan, self._owner.select().plan)

    def mm(self, x: Tensor, other: Tensor) -> Tensor:
        return self.addmm(None, x, other)

    def addmm(
        self, bias: Tensor | None, x: Tensor, other: Tensor, *, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        operands = (x, other) if bias is None else (x, other, bias)
        # The kernel checks nothing, and torch has the words for what is wrong.
        if len({(each.dtype, each.device) for each in operands}) > 1:
            raise Refusal("its operands differ in dtype or device")
        if x.ndim != 2 or other.ndim != 2 or x.shape[1] != other.shape[0]:
            raise Refusal("its operands do not fit each other")
        is_linear = beta == alpha == 1 and (bias is None or bias.shape == other.shape[1:])
        if not is_linear:
            raise Refusal("it does more than a linear layer")
        return self._plan_for(x).run({}, x, other.T, bias)

    def bmm(self, x: Tensor, other: Tensor) -> Tensor:
        """`linear` comes here for a strided input, such as the last positions of a batch."""
        if x.ndim != 3 or other.ndim != 3 or len(x) != len(other):
            raise Refusal("its operands do not fit each other")
        if len(other) > 1 and other.stride(0) != 0:
            raise Refusal("each matrix has weights of its own")
        return self.mm(x.flatten(0, 1), other[0]).unflatten(0, x.shape[:2])

    def _row_sums(self, x: Tensor, dims: Sequence[int] | None) -> Tensor:
        """Return the float32 sums over one dimension, which stays with a size of 1."""
        if dims is None or len(dims) != 1 or x.ndim == 0:
            raise Refusal("it adds along more than one dimension")
        if x.dtype not in _SUMMED_DTYPES:
            raise Refusal(f"it is in {dtype_name(x.dtype)}")
        rows = x.movedim(dims[0], -1).float()
        sums = self._plan_for(x).sum_rows(rows.reshape(-1, rows.shape[-1]))
        return sums.view(*rows.shape[:-1], 1).movedim(-1, dims[0])

    def sum(
        self, x: Tensor, dims: Any, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Tensor:
        # With a `dtype`, torch casts the values before it adds them.
        x = x.to(dtype or x.dtype)
        if not x.is_floating_point():
            return x.sum(dims, keepdim, dtype=dtype)
        sums = self._row_sums(x, dims).to(x.dtype)
        return sums if keepdim else sums.squeeze(dims[0])

    def mean(
        self, x: Tensor, dims: Any, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Tensor:
        x = x.to(dtype or x.dtype)
        means = (self._row_sums(x, dims) / x.shape[dims[0]]).to(x.dtype)
        return means if keepdim else means.squeeze(dims[0])

    def softmax(self, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        exponentials = (wide - wide.amax(dim, keepdim=True)).exp()
        weights = (exponentials / self._row_sums(exponentials, [dim])).contiguous()
        return weights if half_to_float else weights.to(x.dtype)

    def layer_norm(
        self, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Also returns each row's mean and `1 / std`, for the backward pass."""
        dims = range(-len(shape), 0)
        affine_shapes = [each.shape for each in (weight, bias) if each is not None]
        if any(each != tuple(shape) for each in (x.shape[-len(shape) :], *affine_shapes)):
            raise Refusal("its operands do not fit each other")
        mean = self._row_sums(x, dims) / shape[0]
        centered = x - mean
        factor = (self._row_sums(centered * centered, dims) / shape[0] + eps).rsqrt()
        y = centered * factor
        if weight is not None:
            y = y * weight
        if bias is not None:
            y = y + bias
        return y.to(x.dtype).contiguous(), mean, factor

    def topk(
        self, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> tuple[Tensor, Tensor]:
        """torch may break a tie either way, and 16-bit logits often tie. Take the lower index."""
        if x.ndim == 0:
            return _ATEN.topk.default(x, k, dim, largest, sorted)
        values, indices = x.sort(dim=dim, descending=largest, stable=True)
        return values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous()


_ATEN = torch.ops.aten
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    _ATEN.mm.default: _Replacements.mm,
    _ATEN.addmm.default: _Replacements.addmm,
    _ATEN.bmm.default: _Replacements.bmm,
    _ATEN.sum.dim_IntList: _Replacements.sum,
    _ATEN.mean.dim: _Replacements.mean,
    _ATEN._softmax.default: _Replacements.softmax,
    _ATEN.native_layer_norm.default: _Replacements.layer_norm,
    _ATEN.topk.default: _Replacements.topk,
}


@cache
def _is_composite(op: Any) -> bool:
    """Whether torch can express `op` by other operators."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    return op.namespace == "aten" and op.has_kernel_for_dispatch_key(key)


@cache
def _adds_up(op: Any) -> bool:
    name = op.overloadpacket.__name__.strip("_")
    if name in _LOOKALIKES:
        return False
    has_adding_name = any(part in name for part in _ADDING_NAMES)
    return has_adding_name or name.endswith(_PRODUCT_ENDINGS) or name in _OTHER_SUMS


def _accumulates(op: Any, args: Sequence[Any]) -> bool:
    """Whether this is `index_put(x, indices, values, accumulate=True)`."""
    is_index_put = op.overloadpacket in (_ATEN.index_put, _ATEN.index_put_)
    return is_index_put and len(args) > 3 and args[3]


def _has_floats_to_round(args: Sequence[Any]) -> bool:
    """Sums of integers are exact in any order, and an empty tensor has nothing to add."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    return any(each.is_floating_point() for each in tensors) and all(map(Tensor.numel, tensors))
