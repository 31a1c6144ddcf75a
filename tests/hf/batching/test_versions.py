"""An untested release of transformers runs only if it behaves as the tested ones do."""

import sys

import pytest
import torch

import glowplug as gp
from tests.hf.batching.support import config, generation
from tests.hf.support import tiny

VARIABLE = "GLOWPLUG_UNTESTED_TRANSFORMERS"


@pytest.fixture
def start_on(monkeypatch):
    """Return a function that makes a manager, as if that version were installed."""
    model = gp.hf.convert(tiny("llama"), page_size=4)
    from glowplug.hf.batching import methods, versions

    monkeypatch.delenv(VARIABLE, raising=False)
    methods._check_release.cache_clear()

    def start(version):
        monkeypatch.setattr(versions.transformers, "__version__", version)
        return model.init_continuous_batching(generation(), config())

    yield start
    methods._check_release.cache_clear()


def change_batches(monkeypatch, change):
    ios = sys.modules["transformers.generation.continuous_batching.input_outputs"]
    stock = ios.ContinuousBatchingIOs.get_model_kwargs

    def get_model_kwargs(self, **options):
        batch = stock(self, **options)
        return batch | change(batch)

    monkeypatch.setattr(ios.ContinuousBatchingIOs, "get_model_kwargs", get_model_kwargs)


@pytest.mark.parametrize("version", ["5.28.0.dev0", "6.0.0"])
def test_a_newer_release_is_refused(start_on, version):
    with pytest.raises(RuntimeError, match=f"5.17 and 5.27 .*{version} is outside .*{VARIABLE}=1"):
        start_on(version)


@pytest.mark.full
@pytest.mark.parametrize(("version", "override"), [("5.22.1", ""), ("5.28.0", "1")])
def test_a_release_that_passes_the_check_runs(start_on, monkeypatch, version, override):
    monkeypatch.setenv(VARIABLE, override)
    random_state = torch.get_rng_state()
    assert not start_on(version).is_running()
    assert torch.equal(torch.get_rng_state(), random_state)


def shifted_table(batch):
    table = batch["block_table"]
    return {"block_table": None if table is None else table.roll(1, 1)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (shifted_table, "gives wrong tokens"),
        pytest.param(lambda _: {"tree_mask": 1}, "know: .'tree_mask'", marks=pytest.mark.full),
        pytest.param(lambda _: {"is_causal": False}, "with a mask", marks=pytest.mark.full),
        pytest.param(lambda _: {"read_index": None}, "with TypeError", marks=pytest.mark.full),
    ],
)
def test_changed_internals_are_refused_even_with_the_override(
    start_on, monkeypatch, change, message
):
    monkeypatch.setenv(VARIABLE, "1")
    change_batches(monkeypatch, change)
    with pytest.raises(RuntimeError, match=f"5.22.0 .*{message}"):
        start_on("5.22.0")
