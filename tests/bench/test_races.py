"""The search for races, and the watcher's choice of launches, on stand-ins for kernels."""

from itertools import count

import pytest
import torch

from glowplug.backends.triton.kernels.gemm import SUM_SPLITS
from glowplug.bench import faults, races
from glowplug.bench.messages import AsyncLaunch
from glowplug.bench.watcher import LaunchWatcher

BINARY = SUM_SPLITS.binary(
    partial_ptr=torch.float32, out_ptr=torch.bfloat16, MAX_SPLITS=2, BLOCK=32, PDL=False, warps=1
)


def test_a_kernel_that_works_in_place_or_gives_nan_runs_once_in_effect():
    both = torch.tensor([[1, torch.nan], [2, 3], [4, 5]])
    column, other = both[1:, 0], both[:, 1]
    tensors = {"column": column, "other": other, "empty": both[:0]}
    races.require_same_bits("add", lambda: column.add_(10), tensors, repeats=5)
    assert both[:, 0].tolist() == [1, 12, 14]


@pytest.mark.parametrize("bad_launch", [0, 3, 5])
@pytest.mark.parametrize("slip", ["writes -0", "writes nothing"])
def test_one_launch_that_differs_is_found(bad_launch, slip):
    x, out, launches = torch.ones(4), torch.ones(8)[4:], count()

    def launch():
        if next(launches) != bad_launch:
            out[-1] = 0.0
        elif slip == "writes -0":
            out[-1] = -0.0

    with pytest.raises(races.RaceError, match=r"other bits in out of zero$"):
        races.require_same_bits("zero", launch, {"x": x, "out": out}, repeats=5)


def test_each_grid_is_repeated_once_and_huge_tensors_never():
    watcher, grids, small = LaunchWatcher(repeats=3), [], torch.ones(4)
    huge = torch.empty_strided((2,), (2**31,), device="meta")
    for size, tensor in (1, small), (1, small), (2, small), (3, huge):
        watcher(BINARY, lambda grid, _: grids.append(grid[0]), (size, 1, 1), (tensor, small, 4, 2))
    assert grids == [1] * 5 + [2] * 4 + [3]


@pytest.mark.parametrize("capturing", [False, True])
def test_a_launch_that_is_not_waited_for_is_named_as_a_suspect(monkeypatch, capturing):
    messages, waits = [], []
    monkeypatch.setattr(faults, "_send", messages.append)
    monkeypatch.setattr(faults, "synchronize", lambda: waits.append(len(messages)))
    monkeypatch.setattr(faults, "can_synchronize", lambda: not capturing)
    watcher = LaunchWatcher(first_only=True)
    for _ in range(3):
        watcher(BINARY, lambda *_: None, (1, 1, 1), ())
    assert waits == ([] if capturing else [0, 1])
    assert messages[len(waits) :] == [AsyncLaunch(BINARY.name)]
