"""Print the host time of reloading dense weights into a model with Llama-3.1-8B's layers.

Launches are stubbed out and the matrices are tiny, so what is left is the work in Python, which
does not depend on their size. A GPU can be no faster than this. See docs/performance.md.
"""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import glowplug as gp
from glowplug.jit.stub import stubbed_launches

RUNS = 15
CONFIG = LlamaConfig(
    vocab_size=128,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=32,
    num_attention_heads=2,
)


def median_ms(run: Callable[[], object]) -> float:
    seconds = []
    for _ in range(RUNS):
        start = time.process_time()
        run()
        seconds.append(time.process_time() - start)
    return 1000 * statistics.median(seconds)


def report(format: str) -> None:
    trainer = LlamaForCausalLM(CONFIG).bfloat16()
    weights = trainer.state_dict()
    sampler = gp.hf.convert(copy.deepcopy(trainer), quantize=format, backend="triton")
    manager = gp.WeightManager(sampler)

    def stream() -> None:
        with manager.updating() as update:
            update.add(weights)

    whole_ms, streamed_ms = median_ms(lambda: manager.reload(weights)), median_ms(stream)
    print(f"{format}: reload {whole_ms:.0f} ms, updating {streamed_ms:.0f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with stubbed_launches(gp.Target.parse("sm90")):
        for format in ("fp8_block", "nvfp4"):
            report(format)
