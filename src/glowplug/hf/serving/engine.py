"""Load and warm up the model that is served, in the process that will run it."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from transformers import ContinuousBatchingConfig

from glowplug import hf
from glowplug.hf.batching.internals import make_top_1_greedy, max_request_len
from glowplug.hf.decoder import paged_decoder_of
from glowplug.hf.serving.requests import batch_generation_config
from glowplug.warmup.freeze import freeze


@dataclass(frozen=True)
class ServedModel:
    """What to serve. It is pickled if the model gets a process of its own.

    Attributes:
        name: A folder or a hub id, which is also the model's name in requests.
        load_options: The keywords of `hf.load`.
        max_tokens, max_seqs: The most tokens and requests in one step, or None for the default.
    """

    name: str
    load_options: dict[str, Any]
    max_tokens: int | None = None
    max_seqs: int | None = None


class Engine:
    """A model and its manager, which is warmed up and not yet started.

    From then on the process is frozen, until `close`. A late compile warns and goes ahead, since an
    error would end every request in the batch.

    Attributes:
        max_len: The most tokens of a prompt and its answer.
    """

    def __init__(self, served: ServedModel) -> None:
        model: Any = hf.load(served.name, **served.load_options)
        if paged_decoder_of(model) is None:
            raise ValueError(
                f"cannot serve {served.name}, since its attention is not on Glowplug; "
                "`transformers serve` can run it"
            )
        manager = model.init_continuous_batching(
            batch_generation_config(model.generation_config),
            ContinuousBatchingConfig(
                max_batch_tokens=served.max_tokens,
                max_requests_per_batch=served.max_seqs,
                per_request_processors=True,
            ),
        )
        make_top_1_greedy(manager)
        manager.warmup()
        # The server asks the model for a new manager.
        model.init_continuous_batching = lambda **_: manager

        cache_len = max_request_len(manager)
        if cache_len == 0:
            raise ValueError("the KV cache is too small for any request; raise --cache-tokens")
        context_len = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.max_len: int = min(cache_len, context_len or cache_len)
        self.vocab_size: int = model.get_input_embeddings().num_embeddings
        self.model, self.manager = model, manager
        self._frozen = ExitStack()
        self._frozen.enter_context(freeze(on_miss="warn"))

    def close(self) -> None:
        """Stop the manager, without finishing its requests."""
        if self.manager.is_running():
            self.manager.stop(block=True, hard_stop=True)
        self._frozen.close()
