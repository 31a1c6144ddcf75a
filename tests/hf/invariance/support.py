"""Compute one sequence's logits in several ways."""

import torch

import glowplug as gp
from tests.hf.support import padded
from tests.invariance import have_same_bits


def logits_of(model, ids, mask, chunks):
    """Feed left-padded rows in chunks of these lengths. Return the logits of the last row."""
    ids, mask = ids.to(model.device), mask.to(model.device)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    cache, logits, start = gp.hf.PagedCache(), [], 0
    for length in chunks:
        new = slice(start, start + length)
        output = model(ids[:, new], mask[:, : new.stop], positions[:, new], cache)
        logits.append(output.logits[-1])
        start = new.stop
    assert start == ids.shape[1]
    return torch.cat(logits)[mask[-1].bool()].cpu()


def logits_by_way(model, length, others, steps=2):
    """Return the logits of one sequence, alone or after sequences of the lengths `others`."""
    ids, mask = padded(*others, length).values()
    width = ids.shape[1]
    alone = ids[-1:, -length:], mask[-1:, -length:]
    prompt = length - steps
    return {
        "prefill alone": logits_of(model, *alone, [length]),
        "prefill in a batch": logits_of(model, ids, mask, [width]),
        "chunks and decode alone": logits_of(model, *alone, [3, prompt - 3, *[1] * steps]),
        "decode in a batch": logits_of(model, ids, mask, [width - steps, *[1] * steps]),
    }


def ways_that_differ(by_way):
    first, *_ = by_way.values()
    assert first.isfinite().all()
    return [way for way, logits in by_way.items() if not have_same_bits(logits, first)]
