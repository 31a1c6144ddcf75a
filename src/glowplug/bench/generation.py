"""The decode speed of `generate` on a model of random weights, beside stock transformers in bf16.

transformers is optional, so it is imported only inside functions, and models are typed `Any`.
"""

import gc
import json
import subprocess
import time
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from glowplug.bench.cases import Generation, Workload
from glowplug.bench.fresh_process import run_child
from glowplug.bench.peers.base import Unavailable
from glowplug.bench.results import NOT_REACHED, Result, reason
from glowplug.bench.watcher import watching
from glowplug.checkpoints.schemes import Quantization
from glowplug.decoder.dependent_launch import why_unavailable
from glowplug.jit.runtime import runtime_for
from glowplug.models.config import read_config
from glowplug.models.memory import step_bytes
from glowplug.models.shapes import Settings
from glowplug.models.specs import to_specs
from glowplug.tuning.timing import OUT_OF_TIME, US_PER_SECOND, Budget, Timing
from glowplug.warmup.api import warm_up
from glowplug.warmup.freeze import freeze

EAGER = "transformers eager"
COMPILED = "transformers compiled"
FASTER = "faster transformers"
WITH_PDL = "dependent launch on"
WITHOUT_PDL = "dependent launch off"
# Glowplug itself, with each value of the setting `pdl`.
LAUNCH_MODES = {WITH_PDL: "on", WITHOUT_PDL: "off"}
PEERS = EAGER, COMPILED, FASTER, *LAUNCH_MODES
NO_GPU = "it times decoding on an NVIDIA GPU, and torch finds none"
_NOTES = {
    EAGER: "bf16 weights, with a dynamic cache",
    COMPILED: "bf16 weights, with a static cache and torch.compile's reduce-overhead mode",
    FASTER: "whichever of the two is faster",
    WITH_PDL: 'Glowplug with pdl="on"',
    WITHOUT_PDL: 'Glowplug with pdl="off"',
}
_TIMED_RUNS = 3
# Steps of each run before the clock starts. torch.compile records its graphs for each new cache.
_UNTIMED_STEPS = 4
# The logits are checked on so few tokens that one pass over all of them keeps 16-bit activations,
# as a decode step does.
_CHECKED_PROMPT_TOKENS = 4
_CHECKED_STEPS = 4
# Rounding alone grows to about 0.1 in 32 random layers. Unrelated logits are off by 1.4.
_TOLERANCE = 0.5
_COMPILED_PEER_PROGRAM = f"""
import sys
from {__name__} import time_compiled
time_compiled(sys.argv[1])
"""


def why_cannot_run(on_gpu: bool) -> str | None:
    """Return the reason that this machine cannot run a generate suite, if there is one."""
    if not on_gpu:
        return NO_GPU
    try:
        import glowplug.hf  # noqa: F401
    # With mismatched dependencies, importing transformers raises errors of many kinds.
    except Exception as error:
        return f"it needs transformers 5.17 or later ({reason(error)})"
    return None


def blank_result(case: Generation) -> Result:
    """Return the case's result with nothing measured yet."""
    return Result("generate", case.layer, case.workload.size, facts=case.facts)


def tokens_per_second(timing: Timing, batch: int) -> float:
    """Return the throughput of decode steps that each take `timing`."""
    return US_PER_SECOND * batch / timing.time_us


def measure_generation(
    case: Generation, device: torch.device, backend: str, bandwidth: float
) -> Result:
    """Time Glowplug alone, with its default settings. `add_peer` completes the result.

    bandwidth: the bytes that a copy on `device` reads and writes per second.
    """
    result = _measure(case, device, backend, pdl="auto")
    if result.timing is not None:
        add_bandwidth_share(result, case, Settings(quantize=case.format), bandwidth)
    return result


def add_bandwidth_share(
    result: Result, case: Generation, settings: Settings, bandwidth: float
) -> None:
    """Note what one rank reads in a timed step, and what share of `bandwidth` that takes."""
    assert result.timing is not None
    num_bytes = _bytes_per_step(case, settings)
    bytes_per_second = num_bytes * US_PER_SECOND / result.timing.time_us
    result.facts |= {"step_bytes": num_bytes, "bandwidth_share": bytes_per_second / bandwidth}


def time_launch_mode(
    name: str, case: Generation, device: torch.device, backend: str
) -> Timing | str:
    """Return Glowplug's step time in one of `LAUNCH_MODES`, or the reason that there is none."""
    obstacle = why_unavailable(device)
    if obstacle is not None:
        return obstacle
    result = _measure(case, device, backend, pdl=LAUNCH_MODES[name])
    return result.timing or str(result.failure)


def _bytes_per_step(case: Generation, settings: Settings) -> int:
    """Count the weights, keys and values that the middle one of the timed steps has to read.

    Of an MoE, it counts only one token's experts. So for a batch, it is a lower bound.
    """
    workload = case.workload
    shapes = read_config(workload.model, dict(workload.config), Quantization())
    context = workload.prompt_tokens + _UNTIMED_STEPS + 1 + workload.new_tokens // 2
    one_row = step_bytes(to_specs(shapes, settings), context)
    return one_row.weights + one_row.head + workload.batch * one_row.kv_cache


def _measure(case: Generation, device: torch.device, backend: str, pdl: str) -> Result:
    result = blank_result(case)
    try:
        # Each binary's first launch comes before the timed steps, which replay a CUDA graph.
        with watching(runtime_for(device), first_only=True):
            check_and_time(result, _warmed_model(case, device, backend, pdl), case.workload)
    except Exception as error:
        result.failure = reason(error)
    free_memory()
    return result


def check_and_time(result: Result, model: Any, workload: Workload) -> None:
    """Give `result` the time of a decode step, unless the steps give wrong logits."""
    with freeze(on_miss="warn") as frozen:
        error = _decode_error(model)
        # Written so that an error of NaN fails too.
        if not error < _TOLERANCE:
            raise Unavailable(f"decode steps are off by {error:.2g} from one pass over the tokens")
        result.timing = _time_steps(model, workload)
    result.facts |= {
        "tokens_per_second": tokens_per_second(result.timing, workload.batch),
        "error": error,
        "late_compiles": len(frozen.misses),
        "fused_blocks": len(model.glowplug_report.fused),
        "dependent_launch": model.glowplug_report.dependent_launch,
    }


def _warmed_model(case: Generation, device: torch.device, backend: str, pdl: str) -> Any:
    from glowplug import hf

    workload = case.workload
    model = hf.convert(
        random_model(workload, device), quantize=case.format, backend=backend, pdl=pdl
    )
    warm_up_for(model, workload, longest_prompt=workload.prompt_tokens)
    return model


def warm_up_for(
    model: Any, workload: Workload, *, longest_prompt: int, progress: bool | None = None
) -> None:
    """Warm a model for the check and the timing. It must run wholly on our layers."""
    unsupported = model.glowplug_report.unsupported
    if unsupported:
        name, why = next(iter(unsupported.items()))
        raise Unavailable(f"not on Glowplug: {name} ({why})")
    checked_tokens = _CHECKED_PROMPT_TOKENS + _CHECKED_STEPS
    warm_up(
        model,
        max_tokens=workload.batch * max(longest_prompt, checked_tokens),
        cudagraph_capture_sizes=[workload.batch],
        max_seqs=workload.batch,
        max_seq_len=longest_prompt + checked_tokens + _UNTIMED_STEPS + workload.new_tokens,
        progress=progress,
    )


def random_model(workload: Workload, device: torch.device) -> Any:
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


def generate(model: Any, *, batch: int, prompt_tokens: int, new_tokens: int, **options: Any) -> Any:
    """Decode greedily from random prompts. `options` go to `model.generate`."""
    ids = torch.randint(model.config.vocab_size, (batch, prompt_tokens), device=model.device)
    mask = torch.ones_like(ids)
    return model.generate(
        ids, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, **options
    )


@torch.no_grad()
def _decode_error(model: Any) -> float:
    """Return the relative error of the worst decode step's logits.

    The steps use the KV cache and the CUDA graphs. They are compared with one pass over the same
    tokens, which uses neither.
    """
    output = generate(
        model,
        batch=1,
        prompt_tokens=_CHECKED_PROMPT_TOKENS,
        new_tokens=_CHECKED_STEPS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids, step_logits = output.sequences, torch.cat(output.logits)
    # This frees the output's KV pages, so that the pool need not grow.
    del output
    expected = model(ids[:, :-1], use_cache=False).logits[0, -_CHECKED_STEPS:].float()
    return float(((step_logits - expected).norm(dim=1) / expected.norm(dim=1)).max())


class _StepClock:
    """A streamer that times decode steps by when their tokens reach the host.

    A logits processor would not do: with one, Glowplug leaves decoding to transformers' loop.
    """

    def __init__(self, timed_steps: int) -> None:
        self._timed_steps = timed_steps
        self._times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def step_us(self) -> float:
        # The first two calls give the prompt and the prefill's token.
        start = 1 + _UNTIMED_STEPS
        seconds = self._times[start + self._timed_steps] - self._times[start]
        return US_PER_SECOND * seconds / self._timed_steps


def _time_steps(model: Any, workload: Workload, **options: Any) -> Timing:
    """Return the time of one decode step. `options` go to `model.generate`."""

    def run_once() -> float:
        clock = _StepClock(timed_steps=workload.new_tokens)
        generate(
            model,
            batch=workload.batch,
            prompt_tokens=workload.prompt_tokens,
            # The prefill gives the first token.
            new_tokens=1 + _UNTIMED_STEPS + workload.new_tokens,
            streamer=clock,
            **options,
        )
        return clock.step_us

    # The first run is not counted, since libraries plan for each new length as they meet it.
    run_once()
    return Timing.of([run_once() for _ in range(_TIMED_RUNS)])


def time_peer(name: str, workload: Workload, device: torch.device, budget: Budget) -> Timing | str:
    """Return the step time of `EAGER` or `COMPILED`, or the reason that there is none."""
    peer: Timing | str
    try:
        if name == EAGER:
            peer = _time_steps(random_model(workload, device), workload, disable_compile=True)
        else:
            # In a process of its own, so that the budget can stop the compiler.
            request = {"workload": asdict(workload), "device": str(device)}
            peer = Timing(**run_child(_COMPILED_PEER_PROGRAM, request, budget))
    except subprocess.TimeoutExpired:
        peer = OUT_OF_TIME
    except Exception as error:
        peer = reason(error)
    free_memory()
    return peer


def add_peer(result: Result, name: str, timing_or_reason: Timing | str) -> None:
    """Enter a baseline in a result: its timing, or why it has none.

    All start as `NOT_REACHED`. Once `EAGER` and `COMPILED` are known, this also enters the
    `FASTER` of the two.
    """
    result.peers[name] = timing_or_reason
    eager, compiled = result.peers[EAGER], result.peers[COMPILED]
    both_were_tried = NOT_REACHED not in (eager, compiled)
    if isinstance(eager, Timing) and isinstance(compiled, Timing):
        result.peers[FASTER] = min(eager, compiled, key=lambda timing: timing.time_us)
    elif both_were_tried:
        result.peers[FASTER] = "it needs both of the others"
    # Only a baseline with a timing gets its note on how it was run.
    timed_peers = [each for each, timing in result.peers.items() if isinstance(timing, Timing)]
    result.notes = {each: _NOTES[each] for each in timed_peers}


def time_compiled(request_json: str) -> None:
    """Print the step time with a static cache, for which `generate` compiles by itself."""
    from torch._dynamo.utils import counters
    from transformers import CompileConfig

    request = json.loads(request_json)
    workload, device = Workload(**request["workload"]), torch.device(request["device"])
    compile_config = CompileConfig(mode="reduce-overhead")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        # For tests: transformers does not otherwise compile on the CPU.
        compile_config._compile_all_devices = True  # type: ignore[assignment]
    model = random_model(workload, device)
    graphs_before = counters["stats"]["unique_graphs"]
    timing = _time_steps(
        model, workload, cache_implementation="static", compile_config=compile_config
    )
    if counters["stats"]["unique_graphs"] == graphs_before:
        raise RuntimeError("transformers did not compile the model")
    print(json.dumps(asdict(timing)))


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
