"""Turn this process into one where b12x's host code and compiler run for a GPU that is not there.

Host tensors claim to be on the GPU, and kernels are recorded instead of launched. That cannot be
undone, so it is for processes of their own: compile workers and tests. It uses b12x's internals.
"""

import multiprocessing
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from glowplug.target import Target

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_FACTORIES = ("empty", "zeros", "ones", "full")
# CUDA reserves this much of an SM's shared memory for each block.
_RESERVED_SHARED_BYTES = 1024


@dataclass
class Record:
    """launches: each kernel's name and, for CuTe's, its file. compiled: the files written."""

    launches: list[tuple[str, Path | None]] = field(default_factory=list)
    compiled: list[Path] = field(default_factory=list)


def enter(target: Target, gpu: torch.device = GPU) -> Record:
    from b12x._lib import compile_pool, program_cache

    # This is how b12x's own compile workers describe their target to torch, CUTLASS and Triton.
    compile_pool._initialize_worker(
        gpu.index,
        divmod(target.arch, 10),
        "none",
        target.name,
        target.sm_count,
        target.shared_bytes,
        target.shared_bytes + _RESERVED_SHARED_BYTES,
        multiprocessing.Array("q", 2),
    )
    # It also replaces indexing, with a version for fake tensors.
    del torch.Tensor.__getitem__, torch.Tensor.__setitem__
    disguise_host_tensors(gpu)
    vars(torch.cuda).update(synchronize=lambda device=None: None, stream=nullcontext)
    record = _record_launches()

    from b12x.moe.fused_moe import _impl

    # Two questions that only a driver can answer.
    program_cache.stack_limit_bytes = lambda: None
    _impl._compiled_direct_micro_accepts_block_dim = lambda *_: True
    return record


def _record_launches() -> Record:
    from b12x._lib import compile_plan, compiler
    from triton.compiler.compiler import CompiledKernel

    record = Record()

    def launch(name: str, path: Path | None, *arguments: Any, **options: Any) -> None:
        record.launches.append((name, path))

    def wrap(self: Any, executable: Any, program: Any) -> None:
        real_wrap(
            self, partial(launch, program.name, compiler._cache_object_path(program.key)), program
        )

    def store(key: str, *arguments: Any, **options: Any) -> None:
        real_store(key, *arguments, **options)
        record.compiled.append(compiler._cache_object_path(key))

    def load_triton(kernel: Any) -> None:
        kernel.module, kernel.function, kernel.n_regs, kernel.n_spills = 0, 0, 0, 0
        kernel._run = partial(launch, kernel.name, None)

    real_wrap, compile_plan.CompiledCuTeProgram.__init__ = (
        compile_plan.CompiledCuTeProgram.__init__,
        wrap,
    )
    real_store, compiler._store_cute_compile_to_disk = compiler._store_cute_compile_to_disk, store
    compiler._load_cute_compile_from_disk = lambda key: (
        compiler._valid_cute_compile_cache(key) or None
    )
    CompiledKernel._init_handles, CompiledKernel.__del__ = load_triton, lambda kernel: None
    return record


def disguise_host_tensors(gpu: torch.device = GPU) -> None:
    """Make host tensors claim to be on `gpu`, and send allocations for it to the host."""
    # Dynamo indexes torch's functions by identity as it is imported.
    import torch._dynamo

    def on_host(value: Any) -> Any:
        return CPU if isinstance(value, str | torch.device) and "cuda" in str(value) else value

    def keep_on_host(owner: Any, name: str) -> None:
        real = getattr(owner, name)

        @wraps(real)
        def moved(*arguments: Any, pin_memory: bool = False, **options: Any) -> Any:
            if torch._guards.active_fake_mode() is not None:
                return real(*arguments, **options)
            return real(*map(on_host, arguments), **{k: on_host(v) for k, v in options.items()})

        setattr(owner, name, moved)

    for name in ("arange", "tensor", "as_tensor", "empty_strided", *_FACTORIES):
        keep_on_host(torch, name)
    for name in _FACTORIES:
        keep_on_host(torch, f"{name}_like")
        keep_on_host(torch.Tensor, f"new_{name}")
    keep_on_host(torch.Tensor, "to")
    kind: Any = torch.Tensor
    true_device = kind.device.__get__
    kind.device = property(lambda t: gpu if true_device(t) == CPU else true_device(t))
    kind.is_cuda = property(lambda t: t.device == gpu)
    kind.get_device = lambda t: gpu.index
