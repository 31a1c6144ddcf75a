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

import torch

BLOCKS = (2, 24)
MOST_GROWTH = 1.5


def measure(method: str, blocks: int, backend: str, device: str) -> dict[str, float]:
    from transformers import LlamaConfig, LlamaForCausalLM

    from glowplug.blocks import regionally_compile

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=blocks,
        num_attention_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device).eval()
    ids = torch.randint(512, (1, 32), device=device)
    with torch.no_grad():
        expected = model(ids).logits.cpu()
        torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(64, device=device))
        start, used = time.perf_counter(), sum(os.times()[:4])
        compile_model = regionally_compile if method == "regional" else torch.compile
        actual = compile_model(model, backend=backend, fullgraph=True)(ids).logits.cpu()
        times = {"wall": time.perf_counter() - start, "cpu": sum(os.times()[:4]) - used}
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    return times


def in_new_process(method: str, blocks: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps precompiled headers in the temporary folder, whatever its cache is.
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), folder)
        done = subprocess.run(
            [sys.executable, *sys.argv, "--one", method, str(blocks)],
            env={**os.environ, **caches, "TORCHINDUCTOR_COMPILE_THREADS": "1"},
            stdout=subprocess.PIPE,
            check=True,
        )
    return json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.one:
        method, blocks = options.one
        print(json.dumps(measure(method, int(blocks), options.backend, options.device)))
        return 0
    print(f"torch {torch.__version__}, {options.backend} on {options.device}; wall (CPU) time\n")
    print(f"| Compile | {BLOCKS[0]} blocks | {BLOCKS[1]} blocks | Ratio |\n{'| --- ' * 4}|")
    growth = {}
    for method in "regional", "whole":
        runs = [[in_new_process(method, n) for _ in range(options.repeats)] for n in BLOCKS]
        wall, cpu = (
            [statistics.median(run[clock] for run in group) for group in runs]
            for clock in ("wall", "cpu")
        )
        growth[method] = cpu[1] / cpu[0]
        cells = " | ".join(f"{w:.1f} s ({c:.1f})" for w, c in zip(wall, cpu, strict=True))
        print(
            f"| {method} | {cells} | {wall[1] / wall[0]:.2f} ({growth[method]:.2f}) |", flush=True
        )
    return int(growth["regional"] > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
