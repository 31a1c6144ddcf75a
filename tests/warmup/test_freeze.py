import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import glowplug as gp
from glowplug.errors import LateCompileWarning
from tests.support import triton_compiles
from tests.warmup.sweep import empty
from tests.weights.support import Checkpoint, Model, inputs

pytestmark = pytest.mark.triton_version

_page_sizes = itertools.count(3, 2)


@pytest.fixture
def cold_call():
    """A call whose one binary no other test builds."""
    layer = gp.PagedAttention(1, 1, 8, page_size=next(_page_sizes), device="meta")
    k, cache = empty(5, 1, 8), empty(2, layer.spec.page_size, 1, 8)
    with gp.offline("sm120"):
        yield lambda: layer.write(k, k, cache, cache, empty(5, dtype=torch.int32))


def test_a_miss_names_the_kernel_and_the_call_before_compiling(cold_call):
    message = r"write_kv\[.*head_dim=8.*num_kv_heads=1.* at test_freeze.py:\d+"
    with (
        triton_compiles() as events,
        gp.freeze(),
        pytest.raises(gp.LateCompileError, match=message),
    ):
        cold_call()
    assert events == []
    cold_call()
    with gp.freeze():
        cold_call()


def test_warn_compiles_once_and_the_innermost_mode_holds(cold_call):
    with gp.freeze() as outer, gp.freeze(on_miss="warn") as inner:
        with pytest.warns(LateCompileWarning, match="write_kv") as caught:
            cold_call()
        cold_call()
    assert len(inner.misses) == len(outer.misses) == 1
    assert caught[0].filename == __file__


def test_freeze_is_process_wide(cold_call):
    with gp.freeze(), ThreadPoolExecutor(1) as pool, pytest.raises(gp.LateCompileError):
        pool.submit(cold_call).result()


@contextmanager
def frozen_in_another_thread(on_miss):
    entered, finished = threading.Event(), threading.Event()

    def hold():
        with gp.freeze(on_miss):
            entered.set()
            finished.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        try:
            assert entered.wait(60)
            yield
        finally:
            finished.set()


def test_another_thread_cannot_weaken_a_freeze(cold_call):
    with gp.freeze(), frozen_in_another_thread("warn"), ThreadPoolExecutor(1) as bystander:
        with pytest.raises(gp.LateCompileError):
            cold_call()
        with pytest.raises(gp.LateCompileError):
            bystander.submit(cold_call).result()


def test_a_thread_that_asked_for_warnings_gets_them(cold_call):
    with gp.freeze("warn"), frozen_in_another_thread("raise"), pytest.warns(LateCompileWarning):
        cold_call()


def test_another_task_cannot_weaken_a_freeze(cold_call):
    async def lenient():
        with gp.freeze("warn"):
            await asyncio.Event().wait()

    async def strict():
        with gp.freeze():
            other = asyncio.create_task(lenient())
            await asyncio.sleep(0)
            try:
                cold_call()
            finally:
                other.cancel()

    with pytest.raises(gp.LateCompileError):
        asyncio.run(strict())


def test_warm_up_inside_freeze_is_late_too():
    with gp.freeze(), pytest.raises(gp.LateCompileError, match="warm_up of triton attention"):
        gp.warm_up(gp.AttentionSpec(1, 1, 24), target="sm120")


def test_a_bad_mode_is_refused():
    with pytest.raises(ValueError, match="unknown on_miss 'ignore'"), gp.freeze("ignore"):
        pass


class NoGpuDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 120, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@pytest.fixture
def compile_their_kernel(monkeypatch):
    @triton.jit
    def their_kernel(out_ptr):
        tl.store(out_ptr, 1.0)

    monkeypatch.setattr(driver, "_active", NoGpuDriver())
    return lambda: their_kernel.warmup(torch.float32, grid=(1,))


def test_other_kernels_are_caught_and_other_hooks_still_run(compile_their_kernel, monkeypatch):
    seen = []

    def hook(fn, **_):
        seen.append(fn.name)

    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", hook)
    with gp.freeze(), pytest.raises(gp.LateCompileError, match="their_kernel"):
        compile_their_kernel()
    assert len(seen) == 1
    assert knobs.runtime.jit_cache_hook is hook


def test_a_hook_installed_inside_freeze_survives_it(compile_their_kernel, monkeypatch):
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", None)
    with gp.freeze():
        ours = knobs.runtime.jit_cache_hook
        theirs = knobs.runtime.jit_cache_hook = lambda **event: ours(**event)
    assert knobs.runtime.jit_cache_hook is theirs
    with gp.freeze("warn") as frozen, pytest.warns(LateCompileWarning):
        compile_their_kernel()
    assert len(frozen.misses) == 1


def test_a_direct_triton_compile_is_caught_and_other_listeners_still_run():
    @triton.jit
    def compiled_by_hand(out_ptr):
        tl.store(out_ptr, 2.0)

    source = triton.compiler.ASTSource(compiled_by_hand, {"out_ptr": "*fp32"})
    caught = pytest.raises(gp.LateCompileError, match="compiled_by_hand")
    with triton_compiles() as events, gp.freeze(), caught:
        triton.compile(source, GPUTarget("cuda", 120, 32))
    assert len(events) == 1
    assert knobs.compilation.listener is None


@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
def test_nothing_compiles_during_or_after_a_reload(form):
    new = Checkpoint(form)
    keys = {"attn.k_proj.weight": new.dense["attn.k_proj.weight"]}
    with gp.offline("sm120"):
        model = Model(Checkpoint(form), "meta")
        gp.warm_up(model, max_tokens=3)
        with triton_compiles() as events, gp.freeze():
            for source in new.tensors(), new.dense, keys:
                assert gp.WeightManager(model).reload(source, partial=source is keys).graphs_valid
                assert model(*inputs("meta")).shape == (3, 1024)
    assert events == []
