"""vLLM 0.35's own collector, unit class and one of its providers, run from its files."""

import sys
from types import SimpleNamespace

import pytest
import torch

import glowplug as gp
from glowplug.bench.peers.vllm_source import VllmSource
from tests.support import VLLM

UNITS = "vllm.utils.b12x"
COLLECTOR = "vllm.model_executor.warmup.b12x_warmup"
PROVIDERS = "vllm.model_executor.kernels.linear.scaled_mm.b12x"
REAL = UNITS, COLLECTOR, PROVIDERS


class Vllm(VllmSource):
    def module(self, name):
        if name in REAL and name not in self._modules:
            self._modules[name] = self._run_module(name)
        return super().module(name)

    def _import(self, name, globals=None, locals=None, fromlist=(), level=0):
        if level > 0:
            # The providers' base classes, which have no part in warmup.
            return SimpleNamespace(**dict.fromkeys(fromlist, object))
        return super()._import(name, globals, locals, fromlist, level)

    def collect(self, model, token_counts):
        collect = self.module(COLLECTOR)._collect_warmup_units
        return list(collect(model, token_counts, torch.bfloat16))

    def warm_up(self, model, max_tokens, capture_sizes=()):
        """Make the call that vLLM's worker makes before it captures its graphs."""
        worker = SimpleNamespace(
            get_model=lambda: model,
            vllm_config=SimpleNamespace(compilation_config=SimpleNamespace(compile_sizes=None)),
            scheduler_config=SimpleNamespace(
                max_num_batched_tokens=max_tokens, max_num_scheduled_tokens=None
            ),
        )
        self.module(COLLECTOR).b12x_warmup(worker, list(capture_sizes))


def import_vllm(monkeypatch):
    """Make it look as if vLLM were imported and had an SM120 card, until the test ends."""
    for name in REAL:
        if not VLLM.joinpath(*name.split(".")).with_suffix(".py").is_file():
            pytest.skip("`make vllm` fetches vLLM's collector")
    vllm = Vllm(VLLM / "vllm", gp.Target.parse("sm120"))
    monkeypatch.setitem(sys.modules, UNITS, vllm.module(UNITS))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    return vllm
