"""Prompts, configs and the oracle for continuous batching."""

from contextlib import nullcontext
from unittest.mock import Mock

import torch

from tests.hf.support import transformers

NEW_TOKENS = 5
BLOCK_SIZE = 8


def generation(**changes):
    """Greedy, with an end token that no tiny model has."""
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": 999}
    return transformers.GenerationConfig(**options | changes)


def config(block_size=BLOCK_SIZE, **changes):
    """So few tokens that prompts come in chunks, beside other sequences' decode steps."""
    config_class = transformers.ContinuousBatchingConfig
    name = "page_size" if hasattr(config_class, "page_size") else "block_size"
    options = {name: block_size, "num_blocks": 48, "max_batch_tokens": 20}
    return config_class(**options | {"max_blocks_per_request": 6} | changes)


def random_prompts(lengths=(1, 7, 8, 27)):
    """One more is added, which shares most of the last."""
    prompts = [torch.randint(2, 96, (length,)).tolist() for length in lengths]
    return [*prompts, [*prompts[-1][:-2], 5]]


def one_by_one(model, prompts, **changes):
    answers = []
    for prompt in prompts:
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(ids, generation(**changes), attention_mask=torch.ones_like(ids))
        answers.append(output[0, len(prompt) :].tolist())
    return answers


def tokens_of(results):
    assert [result.error for result in results.values()] == [None] * len(results)
    return [result.generated_tokens for result in results.values()]


def worst_logprob_error(model, prompts, results):
    """Score each answer in one plain pass. Unlike its tokens, that is not upset by a near tie."""
    errors = []
    for prompt, answer, result in zip(prompts, tokens_of(results), results.values(), strict=True):
        ids = torch.tensor([prompt + answer[:-1]], device=model.device)
        logprobs = model(ids).logits[0, len(prompt) - 1 :].float().log_softmax(-1).cpu()
        chosen = logprobs[range(len(answer)), answer]
        errors += [chosen - torch.tensor(result.logprobs), chosen - logprobs.amax(-1)]
    return float(torch.cat(errors).abs().max())


def pad_as_for_cuda_graphs(monkeypatch):
    """Make transformers pad its batches on the CPU too."""
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    stock_init = ModelRunner.__init__

    def init(runner, *args, **kwargs):
        stock_init(runner, *args, **kwargs)
        runner.pad_inputs = True

    monkeypatch.setattr(ModelRunner, "__init__", init)
    return {
        "q_padding_interval_size": 8,
        "kv_padding_interval_size": 64,
        "max_requests_per_batch": 8,
    }


def allow_async_batching(monkeypatch):
    """Run transformers' async batching on the CPU, with streams and events that do nothing."""
    from transformers.generation.continuous_batching import input_outputs, model_runner

    def init(ios, **arguments):
        ios.current_pair, ios.device = 0, arguments["device"]
        ios.max_batch_tokens = arguments["cache"].max_batch_tokens
        ios.h2d_stream = ios.d2h_stream = ios.compute_stream = Mock()
        ios.io_pairs = [input_outputs.HostDeviceIOPair(**arguments) for _ in range(2)]
        for pair in ios.io_pairs:
            pair.h2d_over = pair.compute_over = pair.d2h_over = Mock()

    monkeypatch.setattr(input_outputs.ContinuousBatchingAsyncIOs, "__init__", init)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for module in input_outputs, model_runner:
        monkeypatch.setattr(module, "stream_context", nullcontext, raising=False)
    return {"use_async_batching": True}


def record_steps(model, monkeypatch):
    """Return a list that gets each step that the decoder runs."""
    state, steps = model.get_decoder().forward.state, []
    run = state.run_eagerly
    monkeypatch.setattr(
        state, "run_eagerly", lambda step, **k: steps.append(step) or run(step, **k)
    )
    return steps
