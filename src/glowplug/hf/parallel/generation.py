"""Keep the ranks of a split model together in `generate`: one prompt, one text and one end.

Every rank runs transformers' loop on the same logits. Plain greedy decoding therefore needs no
exchange after the start. Random numbers, clocks and users' code do.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from transformers import (
    Cache,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteriaList,
)
from transformers.generation import GenerationMode

from glowplug.hf.decoder import paged_decoder_of
from glowplug.parallel.collectives import broadcast_tensors
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.messages import as_bytes
from glowplug.parallel.ranks import RankGroup

_SIGNATURE = inspect.signature(GenerationMixin.generate)
# The arguments with a user's code. A rank may have any, or none.
_PROCESSOR_ARGUMENTS = ("logits_processor", "prefix_allowed_tokens_fn")
_CODE_ARGUMENTS = (*_PROCESSOR_ARGUMENTS, "stopping_criteria", "streamer")
_DRAFT_SETTINGS = ("assistant_early_exit", "use_mtp")


@contextmanager
def generating_together(
    model: Any, exchange: Exchange, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[None]:
    """Goes around a call of `generate` with these arguments.

    Raises:
        ValueError: The ranks' calls differ, or ask for what a split model cannot do.
        RuntimeError: The model is generating already. The two calls' collectives would mix.
    """
    call = object()
    if vars(model).setdefault("glowplug_generating", call) is not call:
        raise RuntimeError("a model that is split over ranks runs only one generate at a time")
    try:
        agreement = _agree_on_call(model, exchange, args, kwargs)
        # `generate` makes its processors and criteria with these two methods.
        model._get_logits_processor = agreement.get_logits_processor
        model._get_stopping_criteria = agreement.get_stopping_criteria
        random_state = _random_state(model.device)
        try:
            with exchange.ranks.reporting():
                yield
        finally:
            del model._get_logits_processor, model._get_stopping_criteria
            if exchange.rank > 0 and agreement.samples:
                _set_random_state(random_state, model.device)
    finally:
        del model.glowplug_generating


def _agree_on_call(
    model: Any, exchange: Exchange, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> "_Agreement":
    ranks = exchange.ranks
    with ranks.together():
        arguments = dict(_SIGNATURE.bind(model, *args, **kwargs).arguments)
        del arguments["self"]
        arguments |= arguments.pop("kwargs", {})
        _check_has_no_draft_model(model, arguments)
        own_code = [name for name in _CODE_ARGUMENTS if _is_given(arguments.pop(name, None))]
        call = _describe_call(model, arguments)
    ranks.check_same(call)
    paged_decoder = paged_decoder_of(model)
    if paged_decoder is not None:
        paged_decoder.agree_with_other_ranks()
    return _Agreement(model, exchange, ranks.gather(own_code))


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, list) else value is not None


def _check_has_no_draft_model(model: Any, arguments: Mapping[str, Any]) -> None:
    """A draft model would run on each rank alone, and nothing would keep the drafts equal."""
    configs = arguments.get("generation_config"), model.generation_config
    for name in ("assistant_model", *_DRAFT_SETTINGS):
        if arguments.get(name) or any(getattr(config, name, None) for config in configs):
            raise ValueError(
                f"a model that is split over ranks cannot generate with {name}; "
                "prompt_lookup_num_tokens works"
            )


def _describe_call(model: Any, arguments: Mapping[str, Any]) -> dict[str, str]:
    given = {name: value for name, value in arguments.items() if value is not None}
    call = {f"{name} in generate": _describe(value) for name, value in given.items()}
    for name, value in model.generation_config.to_dict().items():
        call[f"{name} in the model's generation_config"] = _describe(value)
    return call


def _describe(value: Any) -> str:
    """Return a text that is equal on two ranks if their values are."""
    if isinstance(value, Tensor):
        return f"a tensor {list(value.shape)} with the digest {_digest(value)}"
    if isinstance(value, GenerationConfig):
        return _describe(value.to_diff_dict())
    if isinstance(value, Cache):
        return f"a cache of {value.get_seq_length()} positions"
    if isinstance(value, Mapping):
        return ", ".join(sorted(f"{key}={_describe(item)}" for key, item in value.items()))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, Number):
        # Not `repr`, which tells NumPy's numbers from Python's.
        return str(value)
    if value is None or isinstance(value, str):
        return repr(value)
    return type(value).__name__


def _digest(tensor: Tensor) -> str:
    if tensor.is_meta:
        return "of no values"
    return hashlib.sha256(as_bytes(tensor).cpu().numpy().tobytes()).hexdigest()[:12]


class _Agreement:
    """Adds what keeps ranks together to the processors and criteria of one call.

    Args:
        code_of_ranks: For each rank, those of `_CODE_ARGUMENTS` that it was given.

    Attributes:
        samples: The call draws random numbers, for which every rank has taken rank 0's state.
    """

    def __init__(self, model: Any, exchange: Exchange, code_of_ranks: list[list[str]]) -> None:
        self._model = model
        self._exchange = exchange
        self._code = {name for names in code_of_ranks for name in names}
        self._only_first_rank_streams = all("streamer" not in each for each in code_of_ranks[1:])
        self.samples = False

    def get_logits_processor(
        self, generation_config: GenerationConfig, *args: Any, **kwargs: Any
    ) -> LogitsProcessorList:
        model, ranks = self._model, self._exchange.ranks
        processors = type(model)._get_logits_processor(model, generation_config, *args, **kwargs)
        self.samples = bool(generation_config.do_sample)
        if self.samples:
            (state,) = broadcast_tensors(ranks, [_random_state(model.device)], sender=0)
            _set_random_state(state, model.device)
        if self._code.isdisjoint(_PROCESSOR_ARGUMENTS):
            return processors
        return LogitsProcessorList([*processors, _FirstRanksScores(ranks, self.samples)])

    def get_stopping_criteria(
        self, generation_config: GenerationConfig, *args: Any, **kwargs: Any
    ) -> StoppingCriteriaList:
        model, config = self._model, generation_config
        criteria = type(model)._get_stopping_criteria(model, config, *args, **kwargs)
        if not (config.do_sample or config.max_time is not None or self._code - {"streamer"}):
            return criteria
        # Beams have more state than their tokens, and a streamer gets a rank's own choice.
        is_plain = config.get_generation_mode() == GenerationMode.SAMPLE
        may_replace_tokens = is_plain and self._only_first_rank_streams
        return _SharedCriteria(criteria, self._exchange, may_replace_tokens=may_replace_tokens)


class _FirstRanksScores(LogitsProcessor):
    """Comes last, and gives every rank what rank 0's processors have made of the scores."""

    def __init__(self, ranks: RankGroup, samples: bool) -> None:
        self._ranks = ranks
        self._samples = samples

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        # A processor may have drawn random numbers.
        sent = [scores, _random_state(scores.device)] if self._samples else [scores]
        received = broadcast_tensors(self._ranks, sent, sender=0)
        if self._samples:
            _set_random_state(received[1], scores.device)
        return received[0].to(scores.device)


class _SharedCriteria(StoppingCriteriaList):
    """Ends a row on all ranks once any would end it, and checks that they chose the same token.

    Equal random states draw other numbers on GPUs of other sizes, or if another thread draws too.
    Rank 0's token then counts, if `may_replace_tokens`.
    """

    def __init__(
        self, criteria: list[Callable[..., Any]], exchange: Exchange, *, may_replace_tokens: bool
    ) -> None:
        super().__init__(criteria)
        self._exchange = exchange
        self._may_replace_tokens = may_replace_tokens

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        own = torch.stack([input_ids[:, -1], super().__call__(input_ids, scores, **kwargs)])
        gathered = self._exchange.all_gather(own.to(self._exchange.ranks.device))
        # `[ranks, rows]` each
        tokens, have_ended = gathered.to(input_ids.device).unbind(1)
        agrees = tokens == tokens[0]
        if self._may_replace_tokens:
            input_ids[:, -1] = tokens[0]
        elif not agrees.all():
            rank = int((~agrees).any(dim=1).nonzero()[0])
            raise RuntimeError(
                f"rank {rank} has chosen other tokens than rank 0, as GPUs of different kinds may; "
                "sample without beams, and give a streamer only to rank 0"
            )
        return (have_ended.bool() & agrees).any(dim=0)


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_random_state(state: Tensor, device: torch.device) -> None:
    # A copy, since torch reads the state from the start of its storage.
    state = state.to("cpu", copy=True)
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
