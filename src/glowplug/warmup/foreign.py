"""Units and providers that are not Glowplug's own, such as those of vLLM's layers."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from glowplug.backends.providers import LayersFirst, is_vllm_unit
from glowplug.backends.units import AfterKernels, LoadBinaries
from glowplug.ops.limits import Limits, b12x_warmup_token_counts

# The sizes at which vLLM 0.35 captures CUDA graphs by default, on the GPUs that b12x supports.
_VLLM_CAPTURE_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))


def foreign_unit(
    provider: Any, module: torch.nn.Module, model: torch.nn.Module, limits: Limits
) -> Any:
    """Ask a provider that follows vLLM's convention for the module's unit. It may give None."""
    dtype = _output_dtype(module, model)
    unit = provider.get_b12x_warmup_unit(module, limits.token_counts, dtype)
    if is_vllm_unit(unit) and not limits.cudagraph_capture_sizes:
        # Such a unit warms only the counts that it is given, and relies on vLLM's long list. Only
        # the unit's class shows that a provider was written for vLLM, so it is asked again.
        unit = provider.get_b12x_warmup_unit(module, _vllm_token_counts(limits), dtype)
    return unit


def _vllm_token_counts(limits: Limits) -> tuple[int, ...]:
    """Return the counts that vLLM warms under these limits, if it is given no capture sizes."""
    largest = min(2 * limits.max_seqs, limits.max_tokens, _VLLM_CAPTURE_SIZES[-1])
    sizes = [size for size in (*_VLLM_CAPTURE_SIZES, limits.max_seqs) if size <= largest]
    return b12x_warmup_token_counts(max_tokens=limits.max_tokens, cudagraph_capture_sizes=sizes)


def _output_dtype(module: torch.nn.Module, model: torch.nn.Module) -> torch.dtype:
    """Return the first 16-bit dtype that the modules state or that a parameter has, else bf16."""
    stated = [
        getattr(owner, attribute, None)
        for owner in (module, model)
        for attribute in ("params_dtype", "dtype")
    ]
    held = (parameter.dtype for parameter in chain(model.parameters(), module.parameters()))
    for dtype in chain(stated, held):
        if dtype is torch.bfloat16 or dtype is torch.float16:
            return dtype
    return torch.bfloat16


def without_gradients(unit: Any) -> Callable[[], object]:
    """Return a foreign unit's `compile`, made to run with gradients off.

    vLLM's own units get inference mode, as in vLLM. Others do not: a workspace that they allocated
    in that mode could not be written outside it.
    """
    work = unit.compile
    if isinstance(work, LoadBinaries | AfterKernels | LayersFirst):
        # Ours, in another library's class. The scheduler must still see what it needs.
        return work
    mode = torch.inference_mode if is_vllm_unit(unit) else torch.no_grad

    def run() -> None:
        with mode():
            work()

    return run
