"""A back end whose kernels take made-up times, on a made-up card with a clock of its own."""

import hashlib
import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

import glowplug as gp
from glowplug._util.checks import MAX_COUNT
from glowplug.backends.choices import Choice, Contest, sizes_to_time
from glowplug.errors import TrialError
from glowplug.extend import (
    Backend,
    BuildJob,
    BuildResult,
    EntryStore,
    LoadBinaries,
    Plan,
    Refusal,
    report_miss,
)
from glowplug.jit.runtime import Runtime, standing_in
from glowplug.selection import unregister_backend
from glowplug.tuning.instruments import Instruments, using_instruments
from glowplug.tuning.timing import Timing

CARD = gp.Target("Toy card", 120, 8, 101376)
SPEC, OTHER_SPEC = gp.GemmSpec(16, 32), gp.GemmSpec(32, 32)
RANGES = (1, 8), (9, 64), (65, MAX_COUNT)
TILES, DEFAULT_TILE = range(1, 9), 4
# What `speed` and the logs call the kernel that needs no compiling. The others are their tiles.
VENDOR = "vendor"
TIMING_SECONDS, COMPILE_SECONDS = 0.01, 3.0

# The one that is in force.
world = None


def name_of(choice):
    return VENDOR if choice.kernel == VENDOR else dict(choice.settings)["tile"]


class ToyStore(EntryStore):
    backend = "toy"
    prefix = "toy-v1"

    def toolchain(self, arch):
        return {"toy compiler": "1"}


@dataclass(frozen=True)
class TileJob(BuildJob):
    store_type = ToyStore
    arch = 120
    tile: int

    @property
    def name(self):
        return f"tile {self.tile}"

    def record_name(self):
        return ToyStore.record_name(self._key())

    def _key(self):
        return hashlib.sha256(self.name.encode()).hexdigest()

    def build(self, store, wait):
        entry = store.entry(self._key())
        if entry.read() is not None:
            return BuildResult(binaries={self: self.name})
        world.compiled.append(self.tile)
        world.now += COMPILE_SECONDS
        if world.faults.get(self.tile) == "does not compile":
            raise SyntaxError("no such tile")
        about = {"name": self.name, "arch": self.arch, "toolchain": store.toolchain(self.arch)}
        entry.write({"toy.sm120.bin": b"code"}, about)
        return BuildResult(binaries={self: self.name}, compiled={self})

    def load(self, store):
        super().load(store)
        world.loaded.add(self.tile)


class ToyPlan(Plan):
    def __init__(self, spec, runtime, chosen=()):
        super().__init__(spec, runtime)
        self._chosen = tuple(chosen)
        # As b12x's plans do, it knows whether it is warm, and shares that with its tuned copies.
        self.warmups = []
        self._defaults = [Choice(*ends, "toy", (("tile", DEFAULT_TILE),)) for ends in RANGES]

    def kernel_at(self, tokens):
        choices = *self._chosen, *self._defaults
        return name_of(next(each for each in choices if each.first <= tokens <= each.last))

    def contests(self, limits):
        return [
            Contest(default, sizes_to_time(default.first, default.last, limits))
            for default in self._defaults
            if default.first <= limits.tokens
        ]

    def challengers(self, choice):
        tile = DEFAULT_TILE if choice.kernel == VENDOR else name_of(choice)
        near = [each for each in (tile - 1, tile + 1) if each in TILES]
        # The vendor's comes last, so that only the search can put it first.
        return [
            *(replace(choice, kernel="toy", settings=(("tile", each),)) for each in near),
            replace(choice, kernel=VENDOR, settings=()),
        ]

    def with_choices(self, choices):
        if world.vendor_withdrawn and any(choice.kernel == VENDOR for choice in choices):
            raise Refusal("the vendor's kernel failed its check")
        tuned = ToyPlan(self.spec, self.runtime, choices)
        tuned.warmups = self.warmups
        return tuned

    def warmup_unit(self, limits, buffers=None):
        kernels = [self.kernel_at(first) for first, _ in RANGES if first <= limits.tokens]
        jobs = tuple(TileJob(tile) for tile in dict.fromkeys(kernels) if tile != VENDOR)
        load = LoadBinaries(self.runtime, jobs=jobs, try_out=partial(self._try_out, kernels))
        return gp.WarmupUnit(f"toy {self.spec}", (self.spec, tuple(kernels)), load)

    def _try_out(self, kernels):
        self.warmups.append(kernels)
        if world.faults.get(VENDOR) == "fails its trial from 9 tokens" and VENDOR in kernels[1:]:
            world.vendor_withdrawn = True
            raise TrialError("the vendor's kernel is off", keeps_backend=True)
        in_use_together = len(self._chosen) > 1
        if in_use_together and "fails beside others" in map(world.faults.get, kernels):
            raise RuntimeError("out of shared memory")

    def run(self, buffers, x):
        kernel = self.kernel_at(len(x))
        if not self.warmups:
            report_miss(f"toy {self.spec}", f"tokens={len(x)}")
        if kernel != VENDOR and kernel not in world.loaded:
            report_miss(f"tile {kernel}", f"tokens={len(x)}")
        world.last_call = self.spec, kernel, len(x)
        y = (x.float() @ buffers["weight_values"].float().T).to(x.dtype)
        match world.faults.get(kernel):
            case "raises":
                raise ZeroDivisionError("a bad tile")
            case "runs out of memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            case "faults":
                world.poisoned = True
                raise RuntimeError("an illegal memory access was encountered")
            case "is wrong":
                y[-1] *= 1.1
            case "is wrong in a graph" if world.capturing:
                y[0] = 0
            case "writes nothing":
                # As from a caching allocator, it gets the memory of the last result of its shape.
                return world.last_output.get(y.shape, torch.zeros_like(y))
        world.last_output[y.shape] = y
        return y


class Toy(Backend):
    store_type = ToyStore

    def plan(self, spec, runtime):
        if spec.op != "gemm" or runtime is None or runtime.target.name != world.card.name:
            raise Refusal("it runs only GEMM, on its own card")
        return ToyPlan(spec, runtime)


class World:
    """One start of a program.

    Attributes:
        speed: Gives the microseconds of a call, from its spec, kernel and token count.
        faults: By kernel, how it misbehaves.
        noise: The largest share by which a timing's median and its percentiles are off.
        timed, compiled: The calls that were timed, and the tiles that were compiled.
    """

    def __init__(self, speed, faults=(), noise=0.0, seed=0, card=CARD):
        self.speed, self.faults, self.noise, self.card = speed, dict(faults), noise, card
        self.now = 0.0
        self.timed, self.compiled, self.loaded, self.last_output = [], [], set(), {}
        self.capturing = self.poisoned = self.vendor_withdrawn = False
        self._random = random.Random(seed)

    def timer(self, run):
        self.capturing = True
        try:
            run()
        finally:
            self.capturing = False
        self.now += TIMING_SECONDS
        self.timed.append(self.last_call)
        time_us = self.speed(*self.last_call) * (1 + self.noise * self._random.uniform(-1, 1))
        return Timing(time_us, time_us * (1 - self.noise), time_us * (1 + self.noise))

    def synchronize(self):
        if self.poisoned:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    @contextmanager
    def started(self):
        """Stand in for a GPU, on which no choice is in force yet."""
        global world
        world = self
        runtime = Runtime(self.card, torch.device("cpu"))
        instruments = Instruments(self.timer, lambda: self.now, self.synchronize)
        with ExitStack() as stack:
            gp.register_backend("toy", Toy(), before="triton")
            stack.callback(unregister_backend, "toy")
            stack.enter_context(standing_in(runtime, "cpu"))
            stack.enter_context(standing_in(runtime, "meta"))
            stack.enter_context(using_instruments(instruments))
            yield self

    def warm_up(self, folder, model=SPEC, **options):
        """Return the report. Afterwards `kernels` has, by spec, the kernel of each range."""
        with self.started():
            report = gp.warm_up(
                model, **{"max_tokens": 128, "jobs": 1, **options}, cache_dir=folder
            )
            self.kernels = {spec: kernels_of(spec) for spec in (SPEC, OTHER_SPEC)}
        return report


def kernels_of(spec):
    plan = gp.select(spec).plan
    return [plan.kernel_at(first) for first, _ in RANGES]


def planted(spec, kernel, tokens):
    """Tile 2 is best up to 8 tokens, the default up to 64, and the vendor's kernel above."""
    if kernel == VENDOR:
        return tokens * (0.5 if tokens > 64 else 3)
    best_tile = 2 if tokens <= 8 else DEFAULT_TILE
    return tokens * (1 + 0.2 * abs(kernel - best_tile))


PLANTED = [2, DEFAULT_TILE, VENDOR]
DEFAULTS = [DEFAULT_TILE] * 3
