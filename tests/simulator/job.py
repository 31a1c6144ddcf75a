"""Glowplug's main job on compiled kernels: load, warm up, freeze, generate, reload, generate."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import glowplug as gp
from glowplug.hf.hub import find_folder
from glowplug.hf.text import load_tokenizer
from tests.simulator.checkpoints import write_other_weights
from tests.simulator.errors import JobFailed
from tests.simulator.lockstep import Lockstep, row_error
from tests.simulator.runtime import SimulatedRuntime, simulating

PROMPT = "The planets of the solar system, in order from the Sun, are Mercury, Venus, Earth,"
# For a model with no tokenizer. This many fill more than a page, and make an MoE sort its routes.
RANDOM_PROMPT_TOKENS = 70
WARMUP_TOKENS = 256


@dataclass(frozen=True)
class Job:
    """model: a folder or a hub id.

    activations: "a16" or "quantized". Under "auto", the two back ends would choose differently.
    tokens: how many to generate, both before and after the reload.
    """

    model: str
    quantize: str | None
    activations: str
    tokens: int


@dataclass(frozen=True)
class Result:
    layer_error: float
    logit_error: float
    late_compiles: int


@dataclass(frozen=True)
class _Generation:
    prompt_logits: Tensor
    layer_error: float
    logit_error: float


def run_job(job: Job, runtime: SimulatedRuntime, say: Callable[[str], None]) -> Result:
    """Raise at the first fault of a kernel, late compile or check that fails."""
    with simulating(runtime), torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        model = _load(job, job.model, "triton")
        _require_all_converted(model)
        folder, _ = find_folder(job.model)
        tokenizer = _tokenizer(job.model)
        say(f"loaded {len(model.glowplug_report.converted)} layers")

        report = gp.warm_up(model, max_tokens=WARMUP_TOKENS, progress=False)
        say(f"warmed up {len(runtime.loaded)} binaries in {report.seconds:.1f} s")

        other_weights = Path(scratch) / "other"
        write_other_weights(folder, other_weights)
        with gp.freeze() as frozen:
            first = _generate(job, model, folder, tokenizer, runtime, say)
            say(f"reloaded other weights: {_reload_in_place(model, other_weights)}")
            second = _generate(job, model, other_weights, tokenizer, runtime, say)

    change = row_error(second.prompt_logits, first.prompt_logits)
    if change <= first.logit_error + second.logit_error:
        raise JobFailed(f"the reload moved the logits by only {change:.3g}, as rounding might")
    say(f"the reload moved the prompt's logits by {change:.2f}")
    return Result(
        layer_error=max(first.layer_error, second.layer_error),
        logit_error=max(first.logit_error, second.logit_error),
        late_compiles=len(frozen.misses),
    )


def _load(job: Job, source: str | Path, backend: str) -> Any:
    options = {"quantize": job.quantize, "activations": job.activations}
    return gp.hf.load(source, device="cpu", backend=backend, **options)


def _require_all_converted(model: Any) -> None:
    if unsupported := model.glowplug_report.unsupported:
        path, reason = next(iter(unsupported.items()))
        raise JobFailed(f"{path} would not run on Glowplug's kernels: {reason}")


def _tokenizer(model: str) -> Any:
    """Return None if the model has none that can be loaded. Any ids will do for the checks."""
    try:
        return load_tokenizer(model)
    except ValueError:
        return None


def _prompt(model: Any, tokenizer: Any) -> list[int]:
    if tokenizer is not None:
        return tokenizer.encode(PROMPT)
    vocabulary = model.get_input_embeddings().num_embeddings
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (RANDOM_PROMPT_TOKENS,), generator=generator).tolist()


def _generate(
    job: Job,
    model: nn.Module,
    checkpoint: Path,
    tokenizer: Any,
    runtime: SimulatedRuntime,
    say: Callable[[str], None],
) -> _Generation:
    """Generate greedily. The twin is loaded from `checkpoint`, so it owes nothing to a reload."""
    lockstep = Lockstep(model, _load(job, checkpoint, "torch"), runtime)

    def step(title: str, ids: list[int]) -> Tensor:
        start, launches = time.perf_counter(), runtime.launches
        logits, error = lockstep.step(ids)
        say(
            f"{title}: {runtime.launches - launches} launches, logit error {error:.4f}, "
            f"{time.perf_counter() - start:.1f} s"
        )
        return logits

    prompt = _prompt(model, tokenizer)
    prompt_logits = step(f"prefill of {len(prompt)} tokens", prompt)
    generated = [int(prompt_logits[-1].argmax())]
    while len(generated) < job.tokens:
        logits = step(f"decode of token {len(generated) + 1}", generated[-1:])
        generated.append(int(logits[-1].argmax()))
    if tokenizer is None:
        say(f"with no tokenizer, the prompt was random; generated the ids {generated}")
    else:
        say(f"after {PROMPT!r}, generated {tokenizer.decode(generated)!r}")
    return _Generation(prompt_logits, lockstep.layer_error, lockstep.logit_error)


def _reload_in_place(model: nn.Module, checkpoint: Path) -> str:
    """Return the reload's report. Captured CUDA graphs would need every address to stay."""
    addresses = {name: buffer.data_ptr() for name, buffer in model.named_buffers()}
    report = gp.WeightManager(model).reload(checkpoint)
    for name, buffer in model.named_buffers():
        if buffer.data_ptr() != addresses.get(name):
            raise JobFailed(f"the reload moved {name} to another address")
    return str(report)
