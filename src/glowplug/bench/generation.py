"""The pace of `generate` on a model of random weights, beside stock transformers in bf16."""

import gc
import json
import subprocess
import time
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from glowplug.bench.cases import Generation, Workload
from glowplug.bench.peers.base import Unavailable
from glowplug.bench.results import NOT_REACHED, Result, reason
from glowplug.bench.startup import run_child
from glowplug.bench.timing import Budget, Timing
from glowplug.bench.watcher import watching
from glowplug.jit.runtime import runtime_for
from glowplug.warmup.api import warm_up
from glowplug.warmup.freeze import freeze

EAGER, COMPILED, FASTER = "transformers eager", "transformers compiled", "faster transformers"
PEERS = EAGER, COMPILED, FASTER
NO_GPU = "it times decoding on an NVIDIA GPU, and torch finds none"
_NOTES = {
    EAGER: "bf16 weights, with a dynamic cache",
    COMPILED: "bf16 weights, with a static cache and torch.compile's reduce-overhead mode",
    FASTER: "whichever of the two is faster",
}
_RUNS = 3
# Steps of each run before the clock starts. torch.compile records its graphs for each new cache.
_UNTIMED_STEPS = 4
# So few that one pass over all of them keeps 16-bit activations, as a decode step does.
_CHECKED_PROMPT = _CHECKED_STEPS = 4
# Rounding alone grows to about 0.1 in 32 random layers. Unrelated logits are off by 1.4.
_TOLERANCE = 0.5
_CHILD = f"import sys, {__name__} as this; this.time_compiled(sys.argv[1])"


def why_not(on_gpu: bool) -> str | None:
    if not on_gpu:
        return NO_GPU
    try:
        import glowplug.hf  # noqa: F401
    # A transformers that does not suit its neighbours raises errors of many kinds.
    except Exception as error:
        return f"it needs transformers 5.17 or later ({reason(error)})"
    return None


def blank_result(case: Generation) -> Result:
    return Result("generate", case.layer, case.workload.size, facts=case.facts)


def measure_generation(case: Generation, device: torch.device, backend: str) -> Result:
    """Time Glowplug alone. `time_peer` and `add_peer` complete the result."""
    result = blank_result(case)
    try:
        # Each binary's first launch comes before the timed steps, which replay a graph.
        with watching(runtime_for(device), first_only=True):
            _measure(result, case, device, backend)
    except Exception as error:
        result.failure = reason(error)
    _free_memory()
    return result


def tokens_per_second(timing: Timing, batch: int) -> float:
    return 1e6 * batch / timing.time_us


def _measure(result: Result, case: Generation, device: torch.device, backend: str) -> None:
    from glowplug import hf

    workload, checked = case.workload, _CHECKED_PROMPT + _CHECKED_STEPS
    model = hf.convert(_random_model(workload, device), quantize=case.format, backend=backend)
    if unsupported := model.glowplug_report.unsupported:
        raise Unavailable("not on Glowplug: {} ({})".format(*next(iter(unsupported.items()))))
    warm_up(
        model,
        max_tokens=workload.batch * max(workload.prompt_tokens, checked),
        cudagraph_capture_sizes=[workload.batch],
        max_seqs=workload.batch,
        max_seq_len=workload.prompt_tokens + checked + _UNTIMED_STEPS + workload.new_tokens,
    )
    with freeze(on_miss="warn") as frozen:
        error = _decode_error(model)
        if not error < _TOLERANCE:
            raise Unavailable(f"decode steps are off by {error:.2g} from one pass over the tokens")
        result.timing = _time_steps(model, workload)
    rate = tokens_per_second(result.timing, workload.batch)
    result.facts |= {"tokens_per_second": rate, "error": error, "late_compiles": len(frozen.misses)}


def _random_model(workload: Workload, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    # With no end token, every run has its full length.
    values: dict[str, Any] = {**workload.config, "eos_token_id": None}
    config = AutoConfig.for_model(**values)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, trust_remote_code=False
        )
    return model.eval().requires_grad_(False)


def _generate(model: Any, batch: int, prompt: int, new: int, **options: Any) -> Any:
    ids = torch.randint(model.config.vocab_size, (batch, prompt), device=model.device)
    return model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False, **options
    )


@torch.no_grad()
def _decode_error(model: Any) -> float:
    """The worst step's logits, from the cache and the graphs, against a pass that uses neither."""
    output = _generate(
        model, 1, _CHECKED_PROMPT, _CHECKED_STEPS, output_logits=True, return_dict_in_generate=True
    )
    ids, found = output.sequences, torch.cat(output.logits)
    # Its pages go back, so that the pool need not grow.
    del output
    expected = model(ids[:, :-1], use_cache=False).logits[0, -_CHECKED_STEPS:].float()
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


class _StepClock:
    """A logits processor. It waits for the device only at the two ends of the timed steps."""

    def __init__(self, steps: int) -> None:
        self._steps, self._calls = steps, 0
        self._times: list[float] = []

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        # Call 0 follows the prefill.
        if self._calls in (_UNTIMED_STEPS, _UNTIMED_STEPS + self._steps):
            if scores.is_cuda:
                torch.cuda.synchronize(scores.device)
            self._times.append(time.perf_counter())
        self._calls += 1
        return scores

    @property
    def step_us(self) -> float:
        start, end = self._times
        return 1e6 * (end - start) / self._steps


def _time_steps(model: Any, workload: Workload, **options: Any) -> Timing:
    """The first run is not counted, since libraries plan for each new length as they meet it."""
    sizes = workload.batch, workload.prompt_tokens, 1 + _UNTIMED_STEPS + workload.new_tokens
    clocks = [_StepClock(workload.new_tokens) for _ in range(1 + _RUNS)]
    for clock in clocks:
        _generate(model, *sizes, logits_processor=[clock], **options)
    return Timing.of([clock.step_us for clock in clocks[1:]])


def time_peer(name: str, workload: Workload, device: torch.device, budget: Budget) -> Timing | str:
    """Return the step time of `EAGER` or `COMPILED`, or the reason for none."""
    peer: Timing | str
    try:
        if name == EAGER:
            peer = _time_steps(_random_model(workload, device), workload, disable_compile=True)
        else:
            # In a process of its own, so that the budget can stop the compiler.
            request = {"workload": asdict(workload), "device": str(device)}
            peer = Timing(**run_child(_CHILD, request, budget))
    except subprocess.TimeoutExpired:
        peer = "the time budget ran out"
    except Exception as error:
        peer = reason(error)
    _free_memory()
    return peer


def add_peer(result: Result, name: str, peer: Timing | str) -> None:
    """Enter `EAGER` or `COMPILED`, and `FASTER` once both have had their turn."""
    result.peers[name] = peer
    both = [result.peers[EAGER], result.peers[COMPILED]]
    timings = [each for each in both if isinstance(each, Timing)]
    if len(timings) == len(both):
        result.peers[FASTER] = min(timings, key=lambda timing: timing.time_us)
    elif NOT_REACHED not in both:
        result.peers[FASTER] = "it needs both of the others"
    result.notes = {n: _NOTES[n] for n, each in result.peers.items() if isinstance(each, Timing)}


def time_compiled(request_json: str) -> None:
    """Print the step time with a static cache, for which `generate` compiles by itself."""
    from torch._dynamo.utils import counters
    from transformers import CompileConfig

    request, compiler = json.loads(request_json), CompileConfig(mode="reduce-overhead")
    workload, device = Workload(**request["workload"]), torch.device(request["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        compiler._compile_all_devices = True  # type: ignore[assignment]
    model, before = _random_model(workload, device), counters["stats"]["unique_graphs"]
    timing = _time_steps(model, workload, cache_implementation="static", compile_config=compiler)
    if counters["stats"]["unique_graphs"] == before:
        raise RuntimeError("transformers did not compile the model")
    print(json.dumps(asdict(timing)))


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
