"""Run models on several ranks, and compare them with one rank or with stock transformers."""

import torch

import glowplug as gp
from tests.hf.support import error, tiny

IDS = torch.randint(3, 90, (2, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])
PROMPTS = {"input_ids": IDS * MASK, "attention_mask": MASK}


def saved(folder, family, **changes):
    tiny(family, **changes).save_pretrained(folder)
    return folder


def load(folder, group, **options):
    return gp.hf.load(folder, group=group, **{"dtype": torch.float32, "device": "cpu"} | options)


def outputs_of(model):
    with torch.no_grad():
        logits = model(input_ids=IDS).logits
    return logits, model.generate(**PROMPTS, max_new_tokens=5, do_sample=False, pad_token_id=0)


def check_outputs(outputs_of_ranks, expected, name, tolerance=1e-5):
    """All ranks must have the same bits, which are `expected` but for rounding."""
    logits, tokens = expected
    for own_logits, own_tokens in outputs_of_ranks:
        assert own_logits.shape == logits.shape, name
        assert error(own_logits, logits) < tolerance, name
        assert torch.equal(own_logits, outputs_of_ranks[0][0]), name
        assert torch.equal(own_tokens, tokens), name


def bytes_of(module):
    tensors = [*module.parameters(), *module.buffers()]
    return sum({t.data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
