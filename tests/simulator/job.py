"""Glowplug's main job on compiled kernels: load, warm up, freeze, generate, reload, generate.

Each generation is done twice: layer by layer, under hooks, and then with the blocks fused.
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import glowplug as gp
from glowplug.hf.hub import find_folder
from glowplug.hf.text import load_tokenizer
from tests.simulator.checkpoints import write_other_weights
from tests.simulator.errors import JobFailed
from tests.simulator.fused_lockstep import FusedLockstep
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
    must_fuse: fail if a block cannot run fused. Otherwise, such a model runs only layer by layer.
    """

    model: str
    quantize: str | None
    activations: str
    tokens: int
    must_fuse: bool


@dataclass(frozen=True)
class Result:
    layer_error: float
    logit_error: float
    block_error: float
    fused_block_calls: int
    late_compiles: int


@dataclass(frozen=True)
class _Generation:
    prompt_logits: Tensor
    layer_error: float
    logit_error: float
    block_error: float = 0.0
    fused_block_calls: int = 0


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
        block_error=max(first.block_error, second.block_error),
        fused_block_calls=first.fused_block_calls + second.fused_block_calls,
        late_compiles=len(frozen.misses),
    )


def _load(job: Job, source: str | Path, backend: str) -> Any:
    options = {"quantize": job.quantize, "activations": job.activations}
    # The twin runs transformers' own blocks.
    options["fuse"] = backend == "triton"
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
    model: Any,
    checkpoint: Path,
    tokenizer: Any,
    runtime: SimulatedRuntime,
    say: Callable[[str], None],
) -> _Generation:
    """Generate greedily. The twin is loaded from `checkpoint`, so it owes nothing to a reload."""
    twin, prompt = _load(job, checkpoint, "torch"), _prompt(model, tokenizer)
    say("layer by layer:")
    layers = Lockstep(model, twin, runtime)
    prompt_logits = _run_steps(layers, prompt, job.tokens, tokenizer, runtime, say)
    generation = _Generation(prompt_logits, layers.layer_error, layers.logit_error)

    if unfused := model.glowplug_report.unfused:
        path, reason = next(iter(unfused.items()))
        if job.must_fuse:
            raise JobFailed(f"{path} would not run fused: {reason}")
        say(f"no fused run, since {path} would not run fused: {reason}")
        return generation
    say("with fused blocks:")
    blocks = FusedLockstep(model, twin, runtime)
    _run_steps(blocks, prompt, job.tokens, tokenizer, runtime, say)
    return replace(generation, block_error=blocks.block_error, fused_block_calls=blocks.block_calls)


def _run_steps(
    lockstep: Lockstep | FusedLockstep,
    prompt: list[int],
    tokens: int,
    tokenizer: Any,
    runtime: SimulatedRuntime,
    say: Callable[[str], None],
) -> Tensor:
    """Return the prompt's logits."""

    def step(title: str, ids: list[int]) -> Tensor:
        start, launches = time.perf_counter(), runtime.launches
        logits, error = lockstep.step(ids)
        say(
            f"  {title}: {runtime.launches - launches} launches, logit error {error:.4f}, "
            f"{time.perf_counter() - start:.1f} s"
        )
        return logits

    prompt_logits = step(f"prefill of {len(prompt)} tokens", prompt)
    generated = [int(prompt_logits[-1].argmax())]
    while len(generated) < tokens:
        logits = step(f"decode of token {len(generated) + 1}", generated[-1:])
        generated.append(int(logits[-1].argmax()))
    if tokenizer is None:
        say(f"  with no tokenizer, the prompt was random; generated the ids {generated}")
    else:
        say(f"  after {PROMPT!r}, generated {tokenizer.decode(generated)!r}")
    return prompt_logits


def _reload_in_place(model: nn.Module, checkpoint: Path) -> str:
    """Return the reload's report. Captured CUDA graphs would need every address to stay."""
    addresses = {name: buffer.data_ptr() for name, buffer in model.named_buffers()}
    report = gp.WeightManager(model).reload(checkpoint)
    for name, buffer in model.named_buffers():
        if buffer.data_ptr() != addresses.get(name):
            raise JobFailed(f"the reload moved {name} to another address")
    return str(report)
