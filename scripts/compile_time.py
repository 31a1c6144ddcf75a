"""Time the cold compile of a Llama with 2 and with 24 blocks, by region and as a whole.

Each figure is the first call in a new process with empty caches, and its output is checked
against eager's. The compiler's own start-up is left out, since it would hide any growth. The exit
status is 1 if 24 regional blocks take over 1.5 times the CPU time of 2.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import torch

FEW_BLOCKS = 2
MANY_BLOCKS = 24
MAX_REGIONAL_GROWTH = 1.5
VOCAB_SIZE = 512


class Seconds(NamedTuple):
    wall: float
    cpu: float


def cpu_seconds() -> float:
    """Return the CPU time of this process and of the compilers that it has run."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def measure(method: str, blocks: int, backend: str, device: str) -> Seconds:
    """Time the first call of a model that is compiled by `method`: "regional" or "whole"."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from glowplug.blocks import regionally_compile

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=blocks,
        num_attention_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device).eval()
    ids = torch.randint(VOCAB_SIZE, (1, 32), device=device)
    compile_model = regionally_compile if method == "regional" else torch.compile
    with torch.no_grad():
        expected = model(ids).logits.cpu()
        # Start the compiler up, off the clock.
        torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(64, device=device))
        wall_start, cpu_start = time.perf_counter(), cpu_seconds()
        actual = compile_model(model, backend=backend, fullgraph=True)(ids).logits.cpu()
        seconds = Seconds(wall=time.perf_counter() - wall_start, cpu=cpu_seconds() - cpu_start)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    return seconds


def measure_in_new_process(method: str, blocks: int) -> Seconds:
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "TORCHINDUCTOR_CACHE_DIR": folder,
            "TRITON_CACHE_DIR": folder,
            # Inductor keeps precompiled headers in the temporary folder, whatever its cache is.
            "TMPDIR": folder,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        done = subprocess.run(
            [sys.executable, *sys.argv, "--one", method, str(blocks)],
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            check=True,
        )
    last_line = done.stdout.splitlines()[-1]
    return Seconds(**json.loads(last_line))


def median_of_runs(method: str, blocks: int, repeats: int) -> Seconds:
    runs = [measure_in_new_process(method, blocks) for _ in range(repeats)]
    return Seconds(
        wall=statistics.median(run.wall for run in runs),
        cpu=statistics.median(run.cpu for run in runs),
    )


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many")
    # What `measure_in_new_process` passes: a method and a number of blocks.
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def main() -> int:
    options = parse_arguments()
    if options.one:
        method, blocks = options.one
        seconds = measure(method, int(blocks), options.backend, options.device)
        print(json.dumps(seconds._asdict()))
        return 0

    print(f"torch {torch.__version__}, {options.backend} on {options.device}; wall (CPU) time\n")
    print_row("Compile", f"{FEW_BLOCKS} blocks", f"{MANY_BLOCKS} blocks", "Ratio")
    print_row("---", "---", "---", "---")
    cpu_growth = {}
    for method in "regional", "whole":
        few = median_of_runs(method, FEW_BLOCKS, options.repeats)
        many = median_of_runs(method, MANY_BLOCKS, options.repeats)
        cpu_growth[method] = many.cpu / few.cpu
        print_row(
            method,
            f"{few.wall:.1f} s ({few.cpu:.1f})",
            f"{many.wall:.1f} s ({many.cpu:.1f})",
            f"{many.wall / few.wall:.2f} ({cpu_growth[method]:.2f})",
        )
    return 1 if cpu_growth["regional"] > MAX_REGIONAL_GROWTH else 0


if __name__ == "__main__":
    sys.exit(main())
