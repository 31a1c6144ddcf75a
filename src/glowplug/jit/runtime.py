"""Where launches go: to a GPU, nowhere (`offline`), or to the test interpreter."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch

from glowplug._util.launch_mode import launch_mode
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.dependent import waits_for_inputs
from glowplug.jit.guard import report_miss
from glowplug.jit.isolation import load_with_host_code
from glowplug.jit.residency import register_count, resident_programs
from glowplug.target import Target

Grid = tuple[int, int, int]
Launcher = Callable[[Grid, tuple[Any, ...]], None]
Watcher = Callable[[Binary, Launcher, Grid, tuple[Any, ...]], None]


class Runtime:
    """Loads Triton binaries for one device, and launches them.

    This base class is the runtime of `offline`: it compiles, checks arguments and executes nothing.

    Attributes:
        target: the GPU that it builds for.
        device: where the tensors of its launches are.
    """

    # Whether launches need cubins, and whether they reach a GPU.
    compiles = True
    on_gpu = False
    # If set, it is handed each loaded launch to carry out. Checks use it to find faults and races.
    watcher: Watcher | None = None

    def __init__(self, target: Target, device: torch.device) -> None:
        self.target = target
        self.device = device
        self._launchers: dict[Binary, Launcher] = {}
        self._lock = threading.Lock()

    @property
    def executes(self) -> bool:
        """Whether other libraries' kernels give values here. A dry run never starts CUDA."""
        return self.on_gpu and torch.cuda.is_initialized()

    def launch(self, binary: Binary, grid: Grid, *arguments: Any) -> None:
        """Run `binary` on the current stream, with no check of the arguments on a GPU.

        `grid` has all three axes. `arguments` are the kernel's, in order, without its constexprs.
        """
        launcher = self._launchers.get(binary)
        if launcher is None:
            if not self.is_ready(binary):
                report_miss(binary.name, binary.describe_call(arguments))
            launcher = self.load(binary)
        if self.watcher is None:
            launcher(grid, arguments)
        else:
            self.watcher(binary, launcher, grid, arguments)

    def is_ready(self, binary: Binary) -> bool:
        """Whether a launch would need no compile, no disk and no module load."""
        return compiler.is_built(binary, self.target)

    def load(self, binary: Binary) -> Launcher:
        """Make `binary` ready to launch, building it if need be."""
        if binary not in self._launchers:
            kernel = compiler.build(binary, self.target).kernel if self.compiles else None
            with self._lock:
                # Another thread may have loaded it meanwhile.
                if binary not in self._launchers:
                    self._launchers[binary] = self._make_launcher(binary, kernel)
        return self._launchers[binary]

    def residency(self, binary: Binary, call: str) -> int | None:
        """Return how many programs of `binary` an SM holds, or None if nothing is compiled here.

        This loads the binary as a launch would. `call` describes that launch, for `freeze`.
        """
        if not self.compiles:
            return None
        return self._built_residency(binary, call)

    def _built_residency(self, binary: Binary, call: str) -> int:
        if not self.is_ready(binary):
            report_miss(binary.name, call)
        self.load(binary)
        build = compiler.build(binary, self.target)
        return resident_programs(
            self.target,
            registers=register_count(build.cubin),
            shared_bytes=build.shared_bytes,
            warps=binary.warps,
        )

    def _make_launcher(self, binary: Binary, kernel: Any) -> Launcher:
        return binary.check_arguments


class CudaRuntime(Runtime):
    """Calls a loaded kernel directly, which spares the work that Triton's JIT does per call."""

    on_gpu = True

    def is_ready(self, binary: Binary) -> bool:
        return binary in self._launchers

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device.index)

    def _device_getter(self) -> Callable[[], int]:
        """Return the quickest way to ask for the current GPU. torch's own needs CUDA started."""
        return torch._C._cuda_getDevice if self.executes else torch.cuda.current_device

    def _make_launcher(self, binary: Binary, kernel: Any) -> Launcher:
        from triton import knobs
        from triton.runtime import driver

        index = self.device.index
        # A CompiledKernel binds itself to the first device that loads it.
        kernel = copy.copy(kernel)
        with self._on_device():
            load_with_host_code(kernel._init_handles)
        ordinary_run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
        dependent_run = _as_dependent(ordinary_run) if waits_for_inputs(binary) else None
        constants = tuple(binary.constants.values())
        current_device = self._device_getter()
        current_stream = driver.active.get_current_stream
        settings = knobs.runtime

        def launch(grid: Grid, arguments: tuple[Any, ...]) -> None:
            run = ordinary_run
            if dependent_run is not None and launch_mode.dependent:
                if launch_mode.follows_collective:
                    launch_mode.follows_collective = False
                else:
                    run = dependent_run
                    launch_mode.dependent_count += 1
            # Depending on Triton's version, the hook is a chain of calls, a function or None.
            hook = settings.launch_enter_hook
            is_profiled = getattr(hook, "calls", hook)
            if is_profiled or current_device() != index:
                with self._on_device():
                    stream, values = current_stream(index), (*arguments, *constants)
                    about = kernel.launch_metadata(grid, stream, *values)
                    exit_hook = settings.launch_exit_hook
                    run(*grid, stream, function, metadata, about, hook, exit_hook, *values)
            else:
                stream = current_stream(index)
                # The three Nones are the launch's metadata, and the hooks before and after it.
                run(*grid, stream, function, metadata, None, None, None, *arguments, *constants)

        return launch


def _as_dependent(triton_launcher: Any) -> Any:
    """Return a copy of Triton's launcher that asks for programmatic stream serialization.

    Triton's option `launch_pdl` changes no machine code: the launcher just hands it to the driver.
    """
    dependent = copy.copy(triton_launcher)
    dependent.launch_pdl = True
    return dependent


# The runtimes that play a GPU for meta and CPU tensors. The last of each list is in force.
_stand_ins: dict[str, list[Runtime]] = {"meta": [], "cpu": []}


def runtime_for(device: torch.device) -> Runtime | None:
    """Return what runs kernels on tensors of `device`, if anything does."""
    if device.type == "cuda":
        return _cuda_runtime(torch.cuda.current_device() if device.index is None else device.index)
    stack = _stand_ins.get(device.type)
    return stack[-1] if stack else None


def default_runtime() -> Runtime | None:
    """Return the runtime of an enclosing `offline`, else that of the current GPU."""
    runtime = runtime_for(torch.device("meta"))
    if runtime is None and torch.cuda.is_available():
        return runtime_for(torch.device("cuda"))
    return runtime


def set_cpu_runtime(runtime: Runtime) -> None:
    """Send all later launches on CPU tensors to `runtime`."""
    _stand_ins["cpu"] = [runtime]


@cache
def _cuda_runtime(index: int) -> Runtime | None:
    device = torch.device("cuda", index)
    target = Target.detect(device)
    return None if target is None else CudaRuntime(target, device)


@cache
def offline_runtime(target: Target) -> Runtime:
    return Runtime(target, torch.device("meta"))


@contextmanager
def standing_in(runtime: Runtime, device_type: str) -> Iterator[None]:
    """Send the launches on "meta" or "cpu" tensors to `runtime`, process-wide."""
    stack = _stand_ins[device_type]
    stack.append(runtime)
    try:
        yield
    finally:
        # Threads may leave in any order, so this one need not be on top.
        last_position = max(i for i, entered in enumerate(stack) if entered is runtime)
        del stack[last_position]


@contextmanager
def offline(target: str | Target) -> Iterator[Target]:
    """Treat the meta device as a GPU, so that warmup can be run and tested without one.

    Inside the block, in every thread, layers and inputs on the meta device stand for `target`.
    Calls compile real binaries and launch nothing.

    Args:
        target: an architecture or a card, such as "sm120" or "h100".
    """
    runtime = offline_runtime(Target.parse(target))
    with standing_in(runtime, "meta"):
        yield runtime.target
