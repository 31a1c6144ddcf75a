"""Plain greedy decoding, in which the device does not wait for the host between steps.

The graph chooses the next tokens, and they go into the next step without leaving the device. That
step is queued before the host reads them. If they turn out to be the last, it is taken back.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import EosTokenCriteria, GenerationMixin, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from glowplug.hf.cache import CACHE_ARGUMENTS
from glowplug.hf.decoder import PagedDecoder
from glowplug.hf.hooks import has_user_hook
from glowplug.hf.media import ROPE_AXES, is_known_wrapper, is_only_for_prefill
from glowplug.hf.pages import OutOfPagesError
from glowplug.hf.sequences import Sequences
from glowplug.hf.transfers import Download, upload

# What transformers' loop calls at each step, and ours does not. A model may have its own.
STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# Arguments for the model that the loop takes care of, or that only the prefill reads.
_KNOWN_ARGUMENTS = {
    *CACHE_ARGUMENTS,
    "attention_mask",
    "inputs_embeds",
    "logits_to_keep",
    "position_ids",
    "use_cache",
}


@dataclass
class GreedyLoop:
    """One call of `generate`, from where transformers has prepared its arguments."""

    model: Any
    paged_decoder: PagedDecoder
    input_ids: Tensor
    config: Any
    length_limit: MaxLengthCriteria
    eos_ids: Tensor | None
    streamer: Any
    model_kwargs: dict[str, Any]

    @classmethod
    def if_plain(
        cls,
        model: Any,
        paged_decoder: PagedDecoder,
        input_ids: Tensor,
        *,
        logits_processor: list[Any],
        stopping_criteria: list[Any],
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Self | None:
        """Take the arguments of `_sample`. Return None if the call needs transformers' loop.

        The caller has checked that transformers' loop would run no code of the user's.
        """
        config = generation_config
        if config.do_sample or config.is_assistant or logits_processor or synced_gpus:
            return None
        if config.return_dict_in_generate and (config.output_scores or config.output_logits):
            return None
        if type(stopping_criteria) is not StoppingCriteriaList:
            # Such as the list by which the ranks of a split model stop together.
            return None
        criteria = {type(criterion): criterion for criterion in stopping_criteria}
        length_limit = criteria.get(MaxLengthCriteria)
        eos = criteria.get(EosTokenCriteria)
        num_known = 1 if eos is None else 2
        if length_limit is None or len(stopping_criteria) != num_known:
            return None
        if eos is not None and config._pad_token_tensor is None:
            return None
        if not _are_plain_arguments(model, model_kwargs) or _overrides_a_step_method(model):
            return None
        if not paged_decoder.can_replay_model(num_rows=len(input_ids)):
            return None
        return cls(
            model=model,
            paged_decoder=paged_decoder,
            input_ids=input_ids,
            config=config,
            length_limit=length_limit,
            eos_ids=None if eos is None else eos.eos_token_id.flatten(),
            streamer=streamer,
            model_kwargs=model_kwargs,
        )

    def run(self, sequences: Sequences) -> Any:
        """Return what transformers' `_sample` would, and leave the cache as it would."""
        new_tokens = upload(np.stack(self._decode(sequences), axis=1), self.input_ids.device)
        output_ids: Any = torch.cat([self.input_ids, new_tokens], dim=1)
        # This warns if the text has outgrown the model's positions.
        self.length_limit(output_ids[:, :-1], None)
        if self.streamer is not None:
            self.streamer.end()
        if not self.config.return_dict_in_generate:
            return output_ids
        return GenerateDecoderOnlyOutput(sequences=output_ids, **self._cache_argument())

    def _decode(self, sequences: Sequences) -> list[NDArray[np.int64]]:
        """Return the tokens of each step, as `[rows]`."""
        max_steps = self.length_limit.max_length - self.input_ids.shape[1]
        # `[rows]`, or with multimodal RoPE `[axes, rows]`, without the positions in the text.
        positions = self.model_kwargs["position_ids"][..., -1].long().cpu().numpy()
        if positions.ndim == 2:
            positions = positions[-ROPE_AXES:]
        endings = _Endings(len(self.input_ids), self.eos_ids, self.config, self.model.device)
        tokens = _choose(self.model._prefill(self.input_ids, self.config, self.model_kwargs))

        # A step overwrites recurrent states. So if they are of use afterwards, it must not be
        # queued while an end token may still make it needless.
        runs_ahead = sequences.states is None or sequences.is_private or self.eos_ids is None

        chosen: list[NDArray[np.int64]] = []
        while True:
            tokens = endings.pad_ended_rows(tokens)
            download = Download(tokens)
            positions = positions + 1
            is_last = len(chosen) + 1 >= max_steps
            num_cached = sequences.num_positions
            goes_on = False
            try:
                following = None
                if runs_ahead and not is_last:
                    following = self._replay(tokens, positions, sequences)
                chosen.append(download.wait().numpy()[:, 0].copy())
                if self.streamer is not None:
                    self.streamer.put(torch.from_numpy(chosen[-1].copy()))
                goes_on = not is_last and not endings.have_all_ended(chosen[-1])
            finally:
                if not goes_on:
                    sequences.take_back(num_cached)
            if not goes_on:
                return chosen
            if not runs_ahead:
                following = self._replay(tokens, positions, sequences)
            tokens = self._call_model(tokens, positions) if following is None else following

    def _replay(
        self, tokens: Tensor, positions: NDArray[np.int64], sequences: Sequences
    ) -> Tensor | None:
        """Queue a step that may not be needed, and return its tokens, or None if it must wait."""
        if has_user_hook(self.model):
            return None
        try:
            return self.paged_decoder.replay_greedily(tokens, positions, sequences)
        except OutOfPagesError:
            # If the step is needed, `_call_model` raises this again.
            return None

    def _call_model(self, tokens: Tensor, positions: NDArray[np.int64]) -> Tensor:
        """Run a step that no graph covers, as when the rows have outgrown the graphs."""
        position_ids = upload(positions[..., None], tokens.device)
        arguments = {"position_ids": position_ids, "return_dict": True, **self._cache_argument()}
        return _choose(self.model(input_ids=tokens, **arguments))

    def _cache_argument(self) -> dict[str, Any]:
        return {key: self.model_kwargs[key] for key in CACHE_ARGUMENTS if key in self.model_kwargs}


class _Endings:
    """Which rows have had an end token. The device knows it a step before the host does."""

    def __init__(
        self, num_rows: int, eos_ids: Tensor | None, config: Any, device: torch.device
    ) -> None:
        self._eos_ids = set() if eos_ids is None else set(eos_ids.tolist())
        self._open_rows = list(range(num_rows))
        # A single row is never padded, since decoding stops when it ends.
        self._device_eos_ids = None
        if eos_ids is not None and num_rows > 1:
            self._device_eos_ids = eos_ids.to(device)
            self._pad_id = int(config._pad_token_tensor)
            self._has_ended = torch.zeros(num_rows, 1, dtype=torch.bool, device=device)

    def pad_ended_rows(self, tokens: Tensor) -> Tensor:
        """Return `[rows, 1]` tokens, with the pad token in each row that ended before them."""
        if self._device_eos_ids is None:
            return tokens
        tokens = tokens.masked_fill(self._has_ended, self._pad_id)
        self._has_ended |= (tokens == self._device_eos_ids).any(dim=1, keepdim=True)
        return tokens

    def have_all_ended(self, tokens: NDArray[np.int64]) -> bool:
        """Take note of a step's tokens, once the host has them."""
        values = tokens.tolist()
        self._open_rows = [row for row in self._open_rows if values[row] not in self._eos_ids]
        return not self._open_rows


def _choose(output: Any) -> Tensor:
    return output.logits[:, -1].argmax(dim=-1, keepdim=True)


def _are_plain_arguments(model: Any, model_kwargs: dict[str, Any]) -> bool:
    for name, value in model_kwargs.items():
        is_known = name in _KNOWN_ARGUMENTS or is_only_for_prefill(model, name)
        if not is_known and value is not None and value is not False:
            return False
    position_ids = model_kwargs.get("position_ids")
    allowed_ndims = (2, 3) if is_known_wrapper(model) else (2,)
    has_positions = isinstance(position_ids, Tensor) and position_ids.ndim in allowed_ndims
    keeps_last_logits = isinstance(model_kwargs.get("logits_to_keep", 0), int)
    return has_positions and keeps_last_logits and bool(model_kwargs.get("use_cache"))


def _overrides_a_step_method(model: Any) -> bool:
    # A multimodal model prepares its inputs only to leave the media out of the later steps.
    names = STEP_METHODS[1:] if is_known_wrapper(model) else STEP_METHODS
    return any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in names)
