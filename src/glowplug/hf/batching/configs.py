"""Check, complete and read a `ContinuousBatchingConfig`, which is public in transformers."""

from typing import Any

from transformers import ContinuousBatchingConfig

from glowplug._util.integers import ceil_div, next_power_of_two, round_up
from glowplug._util.messages import give_warning
from glowplug.errors import FallbackWarning
from glowplug.hf.batching import sizes
from glowplug.hf.decoder import PagedDecoder
from glowplug.ops.limits import Limits

_BLOCK_SIZE = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
_CACHE_SIZES = ("num_blocks", "num_sectors", "max_memory_percent")
_NO_GRAPHS_WARNING = (
    "continuous batching runs without CUDA graphs, since the model has hooks, code of its own or "
    "modules that cannot be captured; use_cuda_graph=False silences this"
)


def fill_in(config: Any, stand_in: Any, paged_decoder: PagedDecoder, hints: Any) -> None:
    """Check a `ContinuousBatchingConfig`, and choose what it leaves open.

    stand_in: The `BatchedModel` that the manager will run.
    """
    model_config = stand_in.config
    state, pool = paged_decoder.state, paged_decoder.pool
    block_size = getattr(config, _BLOCK_SIZE)
    if block_size == getattr(ContinuousBatchingConfig, _BLOCK_SIZE):
        block_size = round_up(block_size, pool.page_size)
        setattr(config, _BLOCK_SIZE, block_size)
    if block_size < pool.page_size or block_size % pool.page_size != 0:
        raise ValueError(
            f"the {_BLOCK_SIZE} of continuous batching must be a multiple of the model's "
            f"page_size, {pool.page_size}; got {block_size}"
        )

    workload = _read_hints(hints, config, model_config.max_position_embeddings)
    if config.max_requests_per_batch is None:
        config.max_requests_per_batch = workload.num_requests
    if config.max_batch_tokens is None:
        config.max_batch_tokens = sizes.batch_tokens(workload, model_config.vocab_size, pool.device)
    if all(getattr(config, name, None) is None for name in _CACHE_SIZES):
        if state.cache_tokens is not None:
            config.num_blocks = ceil_div(state.cache_tokens, block_size)
        else:
            block_bytes = stand_in.storage.token_bytes * block_size
            config.num_blocks = sizes.cache_blocks(workload, block_size, block_bytes, pool.device)
    if config.max_blocks_per_request is None:
        # Plain PyTorch would gather every page that the table has room for.
        is_plain = any(layer.selection.plan.is_fallback for layer in state.attention_layers())
        table_width = sizes.blocks_per_request(workload, block_size)
        config.max_blocks_per_request = 0 if is_plain else table_width

    if config.use_cuda_graph is None:
        if not state.suits_external_graphs():
            config.use_cuda_graph = False
            if pool.device.type == "cuda":
                give_warning(_NO_GRAPHS_WARNING, FallbackWarning, stacklevel=4)
    elif any(config.cuda_graph_booleans) and not state.can_capture():
        raise ValueError("this model's steps cannot be captured, so use_cuda_graph must be False")


def _read_hints(hints: Any, config: Any, context_len: int | None) -> sizes.Workload:
    defaults = Limits()
    num_requests, max_seq_len = defaults.max_seqs, None
    if hints is not None:
        if hints.num_requests > 0:
            num_requests = min(num_requests, hints.num_requests)
        if hints.max_generated_length > 0:
            max_seq_len = hints.max_prompt_length + hints.max_generated_length
    return sizes.Workload(
        context_len=context_len or defaults.max_seq_len,
        num_requests=config.max_requests_per_batch or num_requests,
        max_seq_len=max_seq_len,
    )


def limits_of(manager: Any) -> Limits:
    """Return limits that cover the manager's batches."""
    config, defaults = manager.continuous_batching_config, Limits()
    text_config = manager.model.config.get_text_config()
    context_len = getattr(text_config, "max_position_embeddings", None) or defaults.max_seq_len
    table_len = config.max_blocks_per_request * getattr(config, _BLOCK_SIZE)
    return Limits(
        max_tokens=config.max_batch_tokens or defaults.max_tokens,
        max_seqs=config.max_requests_per_batch,
        # transformers pads the longest length to a power of two.
        max_seq_len=max(defaults.max_seq_len, next_power_of_two(context_len), table_len),
    )


def uses_cuda_graphs(manager: Any) -> bool:
    return any(manager.continuous_batching_config.cuda_graph_booleans)


def config_with_block_size(block_size: int, **fields: Any) -> ContinuousBatchingConfig:
    """Return a config with this block size, whatever the release calls it."""
    fields[_BLOCK_SIZE] = block_size
    return ContinuousBatchingConfig(**fields)
