"""What `glowplug warmup` builds from a config is all that the loaded model needs."""

import json
import threading
from concurrent.futures import CancelledError

import pytest

import glowplug as gp
from glowplug.jit import compiler
from glowplug.jit.runtime import offline_runtime
from glowplug.warmup import head_start
from tests.hf.support import tiny
from tests.support import python

SERVE = """
import sys, torch, glowplug as gp
from tests.support import triton_compiles

model = gp.hf.load(sys.argv[1], quantize="fp8_block", device="cpu")
with gp.offline("sm90"), triton_compiles() as events:
    report = gp.warm_up(model.to("meta"), max_tokens=4)
    with gp.freeze():
        cache = gp.hf.PagedCache()
        for count in 4, 1:
            model(torch.empty(1, count, dtype=torch.long, device="meta"), None, None, cache)
print(report.compiled, report.cached, sum(not hit for _, hit in events))
"""


@pytest.mark.full
def test_another_process_that_loads_the_model_compiles_nothing(tmp_path, glowplug):
    tiny("gpt_oss").save_pretrained(tmp_path)
    flags = "--target", "sm90", "--quantize", "fp8_block", "--max-tokens", 4, "--json"
    status, out, _ = glowplug("warmup", tmp_path, *flags)
    binaries = json.loads(out)["binaries"]
    assert (status, binaries > 5) == (0, True)
    assert python("-c", SERVE, tmp_path).stdout.split() == ["0", str(binaries), "0"]


def test_binaries_are_built_while_the_weights_load(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path)
    runtime, load = offline_runtime(gp.Target.parse("sm90")), gp.WeightManager.load
    begun, release, build = threading.Event(), threading.Event(), compiler.build
    monkeypatch.setattr(head_start, "runtime_for", lambda device: runtime)
    monkeypatch.setattr(compiler, "build", lambda *a: (begun.set(), release.wait(60), build(*a))[2])
    monkeypatch.setattr(gp.WeightManager, "load", lambda *a: begun.wait(60) and load(*a))
    model = gp.hf.load(tmp_path, quantize="fp8_block", device="cpu")
    handle = head_start.head_starts[model]
    assert (begun.is_set(), handle.done) == (True, False)
    gp.warm_up(model)
    with pytest.raises(CancelledError):
        handle.wait(60)
    release.set()
