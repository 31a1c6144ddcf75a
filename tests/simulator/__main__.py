"""Run Glowplug's main job on compiled kernels, with no GPU, and compare it with torch's results.

The job loads a checkpoint, warms up, freezes, generates, reloads other weights and generates again.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from glowplug.formats.registry import FORMATS
from glowplug.target import Target
from tests.simulator.errors import SimulatorError
from tests.simulator.runtime import ARCHITECTURES, SimulatedRuntime

# The tiny models, each with the format that it takes unless --quantize names one.
TINY_FORMATS = {"dense": "nvfp4", "MoE": "fp8_block"}
ACTIVATIONS = ("a16", "quantized")


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument(
        "--model", help="a folder or a hub id; by default, a tiny dense model and a tiny MoE"
    )
    parser.add_argument(
        "--quantize", choices=FORMATS, type=str.lower, help="the format for unquantized weights"
    )
    parser.add_argument(
        "--target",
        choices=[f"sm{arch}" for arch in ARCHITECTURES],
        type=str.lower,
        default="sm120",
        help="the architecture to compile for (default: sm120)",
    )
    parser.add_argument(
        "--activations",
        choices=ACTIVATIONS,
        help="16-bit or quantized; by default a16 for --model, and both for the tiny models",
    )
    parser.add_argument(
        "--tokens", type=int, default=4, help="how many to generate with each set of weights"
    )
    options = parser.parse_args(arguments)
    if options.tokens < 2:
        parser.error(f"--tokens must be at least 2, so that one is decoded; got {options.tokens}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        parser.error("the simulator compiles kernels, so unset TRITON_INTERPRET")
    if find_spec("transformers") is None:
        parser.error("the job needs transformers: pip install 'glowplug[hf]'")
    return options


def run(options: argparse.Namespace, scratch: Path) -> str:
    """Run every job that `options` asks for, and return their summary."""
    # These import transformers, which is slow, and which `parse_arguments` has just looked for.
    from transformers.utils.logging import disable_progress_bar

    from tests.simulator.checkpoints import write_tiny
    from tests.simulator.job import Job, run_job

    disable_progress_bar()
    # By name: the checkpoint and its format.
    models = {}
    if options.model is not None:
        models[options.model] = options.model, options.quantize
        modes = ["a16"]
    else:
        for kind, form in TINY_FORMATS.items():
            write_tiny(kind, scratch / kind)
            models[f"tiny {kind}"] = str(scratch / kind), options.quantize or form
        # Unquantized weights never take quantized activations.
        modes = ["a16"] if options.quantize == "bf16" else list(ACTIVATIONS)
    if options.activations is not None:
        modes = [options.activations]

    titles, results, launches = [], [], 0
    for name, (source, form) in models.items():
        titles.append(name if form is None else f"{name} in {form}")
        for mode in modes:
            print(f"{titles[-1]}, with {mode} activations, on {options.target}", flush=True)
            # A new runtime has loaded nothing, so no job profits from another's warmup.
            runtime = SimulatedRuntime(Target.parse(options.target))
            job = Job(source, form, mode, options.tokens, must_fuse=options.model is None)
            results.append(run_job(job, runtime, say))
            launches += runtime.launches

    logit_error = max(result.logit_error for result in results)
    layer_error = max(result.layer_error for result in results)
    block_error = max(result.block_error for result in results)
    fused_calls = sum(result.fused_block_calls for result in results)
    fused = f"{fused_calls} calls of fused blocks, largest error {block_error:.4f}"
    late_compiles = sum(result.late_compiles for result in results)
    return (
        f"{' and '.join(titles)} on {options.target}: {launches} launches, largest error "
        f"{logit_error:.4f} in the logits and {layer_error:.4f} in a layer, "
        f"{fused if fused_calls else 'no fused run'}, {late_compiles} late compiles"
    )


def say(line: str) -> None:
    print(f"  {line}", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    start = time.perf_counter()
    options = parse_arguments(arguments)
    with tempfile.TemporaryDirectory(prefix="glowplug-simulate-") as scratch:
        # Never the user's own caches.
        cache = os.environ.get("GLOWPLUG_TEST_CACHE_DIR") or os.path.join(scratch, "cache")
        os.environ["GLOWPLUG_CACHE_DIR"] = cache
        os.environ["TRITON_CACHE_DIR"] = os.path.join(scratch, "triton")
        try:
            summary = run(options, Path(scratch))
        except Exception as error:
            # These explain themselves: a fault or failed check, or a model that cannot be read.
            if not isinstance(error, SimulatorError | ValueError | OSError):
                traceback.print_exc()
            reason = "; ".join([str(error), *getattr(error, "__notes__", ())])
            print(f"FAILED: {type(error).__name__}: {' '.join(reason.split())}")
            return 1
    print(f"PASSED: {summary}, {time.perf_counter() - start:.0f} s")
    return 0


if __name__ == "__main__":
    # Most of the time goes to numpy. Torch's idle threads would spin, and take its core.
    torch.set_num_threads(1)
    sys.exit(main())
