"""Check a prompt before it joins a batch, where a bad one would harm the others."""

import operator
from collections.abc import Iterable
from typing import Any


def check_prompt(input_ids: Iterable[Any], vocab_size: int) -> list[int]:
    """Return the tokens as a list. They may also come in a tensor or an array."""
    try:
        tokens = list(map(operator.index, input_ids))
    except TypeError:
        raise TypeError(f"a prompt must be a list of token ids, got {input_ids!r:.60}") from None
    if not tokens:
        # transformers would continue it from the logits of another request.
        raise ValueError("the prompt is empty")
    for token in min(tokens), max(tokens):
        if not 0 <= token < vocab_size:
            raise ValueError(f"the prompt has the token {token}, which the model lacks")
    return tokens
