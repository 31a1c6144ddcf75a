"""Try continuous batching on a tiny model, before trusting an untested release of transformers."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

from glowplug.hf.batching import configs, internals
from glowplug.hf.batching.versions import UntestedVersionError, refusal

_VOCAB_SIZE = 64
_PAGE_SIZE = 4
_NEW_TOKENS = 6
_TIMEOUT_SECONDS = 60


def check_batching(init_continuous_batching: Callable[..., Any]) -> None:
    """Raise `UntestedVersionError` unless a batch gives the tokens of transformers' own `generate`.

    The batch has chunked prefill, a shared prefix, and decode steps on a block table. It runs on
    the CPU, and so says nothing about CUDA graphs.
    """
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            found, expected = _generate_both_ways(init_continuous_batching)
    except UntestedVersionError:
        raise
    except Exception as error:
        raise refusal(f"fails on a test model with {type(error).__name__}: {error}") from error
    if found != expected:
        raise refusal("gives wrong tokens on a test model")


def _generate_both_ways(init_continuous_batching: Callable[..., Any]) -> tuple[Any, Any]:
    # That module imports this one.
    from glowplug.hf.conversion import convert

    config_class: Any = LlamaConfig
    config = config_class(
        vocab_size=_VOCAB_SIZE,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        # With small weights, the next token would hardly depend on attention.
        initializer_range=0.3,
    )
    model: Any = LlamaForCausalLM(config).float().eval()
    prompts = [torch.randint(_VOCAB_SIZE, (length,)).tolist() for length in (3, 21, 9)]
    prompts.append(prompts[1][:18])
    generation_class: Any = GenerationConfig
    generation = generation_class(
        max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=_VOCAB_SIZE, pad_token_id=0
    )
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        output = model.generate(ids, generation, attention_mask=torch.ones_like(ids))
        expected.append(output[0, len(prompt) :].tolist())

    model = convert(model, backend="torch", page_size=_PAGE_SIZE)
    manager = internals.make_manager(
        init_continuous_batching,
        model,
        model.get_decoder().forward,
        generation_config=generation,
        continuous_batching_config=configs.config_with_block_size(
            2 * _PAGE_SIZE, num_blocks=32, max_batch_tokens=16, max_blocks_per_request=6
        ),
    )
    manager.start()
    try:
        request_ids = [manager.add_request(prompt) for prompt in prompts]
        results = [manager.get_result(timeout=_TIMEOUT_SECONDS) for _ in prompts]
    finally:
        manager.stop(block=True, timeout=_TIMEOUT_SECONDS)
    if error := internals.fatal_error(manager):
        raise error
    tokens = {result.request_id: result.generated_tokens for result in results}
    return [tokens[request_id] for request_id in request_ids], expected
