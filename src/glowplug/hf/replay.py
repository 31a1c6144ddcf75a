"""Run a decode step on one of a decoder's CUDA graphs. The caller holds the decoder's lock."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glowplug.hf import graphs
from glowplug.hf.decoder_state import DecoderState
from glowplug.hf.inputs import is_known_to_be_full, mask_of_new_positions, positions_for_graph
from glowplug.hf.sequences import Sequences
from glowplug.hf.step import first_rows


def replay_call(
    state: DecoderState, arguments: dict[str, Any], sequences: Sequences, *, with_head: bool
) -> Any:
    """Return the output of a call from a graph, or None if it is no step that one covers."""
    options = dict(arguments)
    tokens = _pop_tokens(options, None if with_head else state.embedding_for_graphs())
    if tokens is None:
        return None
    position_ids = options.pop("position_ids", None)
    attention_mask = options.pop("attention_mask", None)
    num_rows = tokens.shape[0]
    if num_rows == 0 or options.get("is_causal") is False:
        return None
    if not state.can_replay(num_rows, sequences, options, with_head=with_head):
        return None
    is_full = is_known_to_be_full(attention_mask, sequences, num_rows, 1)
    if not is_full and not mask_of_new_positions(attention_mask, sequences, num_rows, 1).all():
        return None
    num_cached = sequences.num_positions
    positions: Tensor | int | None = num_cached
    if position_ids is not None:
        positions = positions_for_graph(position_ids, state.position_axes)
    if positions is None:
        return None
    captured, graph = replay_step(state, tokens, positions, sequences, with_head=with_head)
    try:
        # The next replay overwrites the graph's own output.
        return captured.wrap(first_rows(graph.output, num_rows).clone())
    except BaseException:
        sequences.take_back(num_cached)
        raise


def replay_step(
    state: DecoderState,
    tokens: Tensor,
    positions: Tensor | NDArray[np.int64] | int,
    sequences: Sequences,
    *,
    with_head: bool,
) -> tuple[graphs.DecodeGraphs, graphs.DecodeGraph]:
    """Take the pages for one more token in each row, and queue the smallest graph that fits."""
    memory = state.current_memory()
    state.check_can_extend(sequences)
    num_rows, num_cached = tokens.shape[0], sequences.num_positions
    has_run = False
    try:
        slots = sequences.extend_by_one(memory, num_rows)
        # Only now, since taking pages may have moved the pool.
        captured = state.current_graphs(with_head=with_head)
        graph = captured.for_rows(num_rows)
        graph.inputs.update(tokens, positions, sequences, slots)
        state.begin_replay()
        has_run = True
        graph.replay()
    except BaseException:
        sequences.take_back(num_cached, has_run=has_run)
        raise
    return captured, graph


def _pop_tokens(options: dict[str, Any], embedding: Tensor | None) -> Tensor | None:
    """Remove and return the input of a call, if it is one token in each row, as a graph takes it.

    embedding: As for `GraphInputs`.
    """
    if embedding is None:
        ids = options.pop("input_ids", None)
        return ids if isinstance(ids, Tensor) and ids.shape[1:] == (1,) else None
    rows = options.pop("inputs_embeds", None)
    if not isinstance(rows, Tensor) or rows.requires_grad or rows.dtype != embedding.dtype:
        return None
    return rows if rows.shape[1:] == (1, embedding.shape[1]) else None
