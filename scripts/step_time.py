"""Measure the host's share of a decode step. It needs no GPU.

The model has a real number of blocks and tiny widths, and runs on the CPU. Its CUDA graphs are
replaced by replays that do nothing, so what is left is the Python around them. On a GPU, the calls
into the driver come on top: the copies, and the launch of the graph.

Each figure is the CPU time of this thread, in the best of many rounds. To compare with another
commit, put that commit's `src` first on PYTHONPATH.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import glowplug as gp
from glowplug.hf import graphs
from glowplug.hf.cache import sequences_of

US_PER_SECOND = 1e6
# The families and depths of Llama-3.1-8B and Qwen3-30B-A3B.
MODELS = {
    "llama": {"num_hidden_layers": 32},
    "qwen3_moe": {
        "num_hidden_layers": 48,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 16,
    },
}
WIDTHS = {
    "vocab_size": 96,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 65536,
    "bos_token_id": 1,
    "pad_token_id": 0,
    "eos_token_id": None,
}
# The tokens in a page, so that each round has one step in which a row needs a new page.
STEPS_PER_ROUND = 64
PROMPT_TOKENS = 8
LARGE_BATCH, LONG_SEQUENCE = 256, 32768


class IdleRecorder:
    """Takes the place of `CudaRecorder`."""

    supports = staticmethod(lambda device: True)

    def __init__(self, device: torch.device) -> None:
        pass

    def __call__(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        return lambda: None, run()


def make_model(family: str, cache_tokens: int, **changes: int) -> Any:
    config = AutoConfig.for_model(family, **WIDTHS | MODELS[family] | changes)
    dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return gp.hf.convert(dense, cache_tokens=cache_tokens)


def best_step_us(step: Callable[[], Any], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.thread_time()
        for _ in range(STEPS_PER_ROUND):
            step()
        times.append(time.thread_time() - start)
    return US_PER_SECOND * min(times) / STEPS_PER_ROUND


def time_call(model: Any, rounds: int) -> float:
    """Time `model(...)` on one new token."""
    prompt = torch.ones(1, PROMPT_TOKENS, dtype=torch.long)
    output = model(prompt)
    arguments = {name: output[name] for name in output.keys() - {"logits"}}
    token = prompt[:, :1].clone()
    return best_step_us(lambda: model(token, **arguments), rounds)


class StepClock:
    """A streamer that notes the time of each step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.thread_time())

    def end(self) -> None:
        pass


def time_generate(model: Any, rounds: int, **options: Any) -> float:
    """Time a step of `generate`, with a streamer, and with an end token that never comes."""
    prompt = torch.ones(1, PROMPT_TOKENS, dtype=torch.long)
    clock = StepClock()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=rounds * STEPS_PER_ROUND + 2,
        eos_token_id=WIDTHS["vocab_size"],
        streamer=clock,
        **options,
    )
    # The first two entries are for the prompt and for the prefill's token.
    round_times = np.diff(clock.times[1::STEPS_PER_ROUND])
    return US_PER_SECOND * float(round_times.min()) / STEPS_PER_ROUND


def time_large_batch(rounds: int, with_graph: bool) -> float:
    """Time a step of many long rows, which need new pages at different steps.

    One block is enough, since all blocks share the page tables. Without a graph, the blocks and
    the final norm are left out.
    """
    max_seq_len = LONG_SEQUENCE + (rounds + 1) * STEPS_PER_ROUND
    model = make_model("llama", LARGE_BATCH * max_seq_len, num_hidden_layers=1)
    decoder = model.model
    tokens = torch.ones(LARGE_BATCH, 1, dtype=torch.long)
    output = decoder(tokens, use_cache=False)
    if with_graph:
        gp.warm_up(model, cudagraph_capture_sizes=[LARGE_BATCH], max_seq_len=max_seq_len)
    else:
        decoder.__class__ = type("Idle", (type(decoder),), {"forward": lambda *_, **__: output})
        vars(decoder).pop("glowplug_fused", None)

    # The pages are taken, but no prefill writes to them.
    cache = gp.hf.PagedCache()
    padding = np.arange(LARGE_BATCH) % STEPS_PER_ROUND
    sequences_of(cache).extend(decoder.forward.memory, np.arange(LONG_SEQUENCE) >= padding[:, None])
    return best_step_us(lambda: decoder(tokens, past_key_values=cache), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="of 64 steps each")
    rounds = parser.parse_args().rounds
    graphs.CudaRecorder = IdleRecorder
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    max_seq_len = (rounds + 1) * STEPS_PER_ROUND
    for family, sizes in MODELS.items():
        model = make_model(family, cache_tokens=max_seq_len)
        gp.warm_up(model, cudagraph_capture_sizes=[1], max_seq_len=max_seq_len)
        print(f"{family}, {sizes['num_hidden_layers']} blocks, batch 1")
        show("model(...)", time_call(model, rounds))
        show("generate, greedy", time_generate(model, rounds))
        show("generate, sampling", time_generate(model, rounds, do_sample=True))
    print(f"{LARGE_BATCH} sequences of {LONG_SEQUENCE} tokens")
    # An older commit takes over a second for each of these rounds.
    few_rounds = max(1, rounds // 6)
    show("with a graph", time_large_batch(few_rounds, with_graph=True))
    show("without one", time_large_batch(few_rounds, with_graph=False))


def show(name: str, time_us: float) -> None:
    print(f"  {name:<20}{time_us:>8.0f} us", flush=True)


if __name__ == "__main__":
    main()
