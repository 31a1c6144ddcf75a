"""Run b12x's host code and compiler in this process, for a GPU that is not there.

Host tensors claim to be on the GPU, and kernels are recorded instead of launched. That cannot be
undone, so it is only for processes of their own: compile workers and tests. It patches private
parts of b12x, torch and Triton.
"""

import multiprocessing
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from glowplug.jit.residency import RESERVED_SHARED_BYTES
from glowplug.target import Target

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
# Each of these exists as `torch.empty`, `torch.empty_like` and `Tensor.new_empty` do.
_FACTORIES = ("empty", "zeros", "ones", "full")
_OTHER_FACTORIES = ("arange", "tensor", "as_tensor", "empty_strided")


@dataclass
class Record:
    """What b12x has done in a dry run.

    Attributes:
        launches: For each launch, the kernel's name and its object file. b12x's Triton kernels have
            None for a file.
        compiled: The object files that were written.
    """

    launches: list[tuple[str, Path | None]] = field(default_factory=list)
    compiled: list[Path] = field(default_factory=list)

    def add_launch(self, name: str, path: Path | None, *arguments: Any, **options: Any) -> None:
        """Take the place of a kernel's launcher. The kernel's arguments are ignored."""
        self.launches.append((name, path))


def enter(target: Target, gpu: torch.device = GPU) -> Record:
    """Start a dry run in which device `gpu` is a `target`. The record fills as b12x is used."""
    _describe_target(target, gpu)
    disguise_host_tensors(gpu)
    # There is nothing to wait for, and there are no streams.
    vars(torch.cuda).update(synchronize=lambda device=None: None, stream=nullcontext)
    record = Record()
    _record_cute_kernels(record)
    _record_triton_kernels(record)
    _stub_driver_queries()
    return record


def _describe_target(target: Target, gpu: torch.device) -> None:
    """Point torch, CUTLASS and Triton at `target`, the way b12x's own compile workers do."""
    from b12x._lib import compile_pool

    compute_capability = divmod(target.arch, 10)
    device_uuid = "none"
    shared_bytes_per_block = target.shared_bytes
    shared_bytes_per_sm = target.shared_bytes + RESERVED_SHARED_BYTES
    activity_counters = multiprocessing.Array("q", 2)
    compile_pool._initialize_worker(
        gpu.index,
        compute_capability,
        device_uuid,
        target.name,
        target.sm_count,
        shared_bytes_per_block,
        shared_bytes_per_sm,
        activity_counters,
    )
    # That also overrides indexing, with a version for fake tensors. Ours are real.
    del torch.Tensor.__getitem__
    del torch.Tensor.__setitem__


def _record_cute_kernels(record: Record) -> None:
    """Let b12x compile and store its CuTe kernels, but neither load nor launch them."""
    from b12x._lib import compile_plan, compiler

    real_init = compile_plan.CompiledCuTeProgram.__init__
    real_store = compiler._store_cute_compile_to_disk

    def init_with_recorder(self: Any, executable: Any, program: Any) -> None:
        path = compiler._cache_object_path(program.key)
        real_init(self, partial(record.add_launch, program.name, path), program)

    def store_and_record(key: str, *arguments: Any, **options: Any) -> None:
        real_store(key, *arguments, **options)
        record.compiled.append(compiler._cache_object_path(key))

    def find_without_loading(key: str) -> bool | None:
        # Loading needs a driver. b12x takes None for a miss, and anything else for the executable.
        return True if compiler._valid_cute_compile_cache(key) else None

    compile_plan.CompiledCuTeProgram.__init__ = init_with_recorder
    compiler._store_cute_compile_to_disk = store_and_record
    compiler._load_cute_compile_from_disk = find_without_loading


def _record_triton_kernels(record: Record) -> None:
    """Let Triton compile kernels, but neither load nor launch them."""
    from triton.compiler.compiler import CompiledKernel

    def pretend_to_load(kernel: Any) -> None:
        kernel.module = kernel.function = 0
        kernel.n_regs = kernel.n_spills = 0
        kernel._run = partial(record.add_launch, kernel.name, None)

    CompiledKernel._init_handles = pretend_to_load
    # Nothing was loaded, so nothing must be unloaded.
    CompiledKernel.__del__ = lambda kernel: None


def _stub_driver_queries() -> None:
    """Answer the two questions that b12x would ask the driver."""
    from b12x._lib import program_cache
    from b12x.moe.fused_moe import _impl

    program_cache.stack_limit_bytes = lambda: None
    _impl._compiled_direct_micro_accepts_block_dim = lambda *_: True


def disguise_host_tensors(gpu: torch.device = GPU) -> None:
    """Make host tensors claim to be on `gpu`, and send allocations for any GPU to the host."""
    # Dynamo lists torch's functions by identity when it is imported, so it must see the real ones.
    import torch._dynamo

    for name in _OTHER_FACTORIES:
        _redirect_to_host(torch, name)
    for name in _FACTORIES:
        _redirect_to_host(torch, name)
        _redirect_to_host(torch, f"{name}_like")
        _redirect_to_host(torch.Tensor, f"new_{name}")
    _redirect_to_host(torch.Tensor, "to")

    tensor_class: Any = torch.Tensor
    get_real_device = tensor_class.device.__get__

    def get_claimed_device(tensor: torch.Tensor) -> torch.device:
        device = get_real_device(tensor)
        return gpu if device == CPU else device

    tensor_class.device = property(get_claimed_device)
    tensor_class.is_cuda = property(lambda tensor: tensor.device == gpu)
    tensor_class.get_device = lambda tensor: gpu.index


def _redirect_to_host(owner: Any, name: str) -> None:
    """Patch the function `owner.name` to use the CPU wherever it is given a CUDA device."""
    real = getattr(owner, name)

    # `pin_memory` is dropped, because pinning needs a driver.
    @wraps(real)
    def redirected(*arguments: Any, pin_memory: bool = False, **options: Any) -> Any:
        # Fake tensors have no memory, so they can be on a GPU that is not there.
        if torch._guards.active_fake_mode() is not None:
            return real(*arguments, **options)
        host_arguments = [_cpu_if_cuda(argument) for argument in arguments]
        host_options = {key: _cpu_if_cuda(value) for key, value in options.items()}
        return real(*host_arguments, **host_options)

    setattr(owner, name, redirected)


def _cpu_if_cuda(argument: Any) -> Any:
    if isinstance(argument, str | torch.device) and "cuda" in str(argument):
        return CPU
    return argument
