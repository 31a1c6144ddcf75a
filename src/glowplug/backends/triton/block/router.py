"""The launcher of the router kernel."""

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div, next_power_of_two
from glowplug.backends.base import Refusal
from glowplug.backends.triton.base import VECTOR, aligned
from glowplug.backends.triton.block.norms import add_norm_arguments, add_norm_variant
from glowplug.backends.triton.kernels.router import ROUTE_TOKENS
from glowplug.backends.triton.operands import WIDEST_NORM
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops import MoeSpec
from glowplug.ops.block import Norm, Residual, Router

# A program holds the logits of all experts in registers.
MAX_EXPERTS = 512
# The smallest tile of the tensor cores. It is also the height for prefill, which spares a binary.
_MIN_TILE = 16
# None of these is measured. At batch 1 a single program reads the whole weight, so it keeps as
# many bytes in flight as the smallest shared memory holds, which is SM120's 99 KiB.
_PIPELINE_BYTES = 96 * 1024
_BYTES_PER_STEP = 16 * 1024
_MIN_BLOCK_K = 32
_MAX_BLOCK_K = 256
_MOST_EXPERTS_FOR_4_WARPS = 128
# With the norm, each token has a program that reads the whole weight. One SM's own bandwidth is
# taken to be the limit for up to this many programs, and L2's beyond. It is unmeasured too.
MAX_TOKENS_WITH_NORM = 16


class TokenRouter:
    """Chooses each token's experts and their weights, in one launch.

    The same launch can first add to the residual stream and normalize it.

    Attributes:
        binary: All that it launches, at any token count.
    """

    def __init__(self, spec: MoeSpec, renormalize: bool, runtime: Runtime) -> None:
        num_experts = spec.num_experts if spec.global_experts is None else spec.global_experts
        if num_experts > MAX_EXPERTS:
            raise Refusal(f"the router takes at most {MAX_EXPERTS} experts; got {num_experts}")
        if spec.top_k > num_experts:
            raise Refusal(f"the router cannot choose {spec.top_k} of {num_experts} experts")
        if spec.hidden_size % VECTOR:
            raise Refusal(
                f"the router needs a hidden size that is a multiple of {VECTOR}; "
                f"it is {spec.hidden_size}"
            )
        if spec.hidden_size > WIDEST_NORM:
            raise Refusal(
                f"the router holds rows of up to {WIDEST_NORM} values; got {spec.hidden_size}"
            )
        self.runtime = runtime
        self._num_experts = num_experts
        self._top_k = spec.top_k
        self._renormalize = int(renormalize)

        block_experts = max(_MIN_TILE, next_power_of_two(num_experts))
        itemsize = spec.dtype.itemsize
        block_k = _BYTES_PER_STEP // (block_experts * itemsize)
        block_k = min(max(block_k, _MIN_BLOCK_K), _MAX_BLOCK_K)
        num_buffers = _PIPELINE_BYTES // ((block_experts + _MIN_TILE) * block_k * itemsize)
        min_warps = 4 if block_experts <= _MOST_EXPERTS_FOR_4_WARPS else 8
        self.binary = ROUTE_TOKENS.binary(
            **add_norm_variant(spec.hidden_size, spec.dtype, min_warps),
            x_ptr=spec.dtype,
            w_ptr=spec.dtype,
            bias_ptr=spec.dtype,
            ids_ptr=torch.int32,
            route_weight_ptr=torch.float32,
            BLOCK_TOKENS=_MIN_TILE,
            BLOCK_EXPERTS=block_experts,
            BLOCK_K=block_k,
            PDL=has_dependent_launch(runtime),
            # The last stage is in registers.
            stages=num_buffers + 1,
        )

    def scratch_bytes(self, tokens: int) -> int:
        """Return the memory of `run`'s results."""
        return tokens * self._top_k * (torch.int32.itemsize + torch.float32.itemsize)

    def run(self, router: Router, rows: Tensor) -> tuple[Tensor, Tensor]:
        """rows: aligned [tokens, hidden_size] -> int32 ids and float32 weights, [tokens, top_k]."""
        _, unused_inputs = add_norm_arguments(Residual(rows), None)
        return self._launch(router, rows, unused_inputs, normalizes=False)

    def run_with_norm(
        self, router: Router, residual: Residual, norm: Norm
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the stream and 16-bit rows that `AddNorm` would, and `run`'s results for them."""
        stream, inputs = add_norm_arguments(residual, norm)
        rows = stream.new_empty(stream.shape)
        ids, route_weights = self._launch(router, rows, inputs, normalizes=True)
        return stream, rows, ids, route_weights

    def _launch(
        self, router: Router, rows: Tensor, norm_inputs: tuple[object, ...], normalizes: bool
    ) -> tuple[Tensor, Tensor]:
        tokens, hidden_size = rows.shape
        weight = aligned(router.weight.contiguous())
        bias = router.bias
        ids = rows.new_empty((tokens, self._top_k), dtype=torch.int32)
        route_weights = rows.new_empty((tokens, self._top_k), dtype=torch.float32)
        self.runtime.launch(
            self.binary,
            (tokens if normalizes else ceil_div(tokens, _MIN_TILE), 1, 1),
            *norm_inputs,
            int(normalizes),
            rows,
            weight,
            # Without a bias, the pointer is not read but still needs a tensor.
            weight if bias is None else bias.contiguous(),
            ids,
            route_weights,
            tokens,
            self._num_experts,
            self._top_k,
            hidden_size,
            rows.stride(0),
            0 if bias is None else 1,
            self._renormalize,
        )
        return ids, route_weights
