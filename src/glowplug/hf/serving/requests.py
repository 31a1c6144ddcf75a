"""Check a request and complete its settings, before it joins a batch.

An error within a step ends the batching thread, and all requests with it. So whatever could cause
one is refused here.
"""

import copy
from dataclasses import dataclass
from typing import Any

from glowplug._util.checks import check_count
from glowplug.hf.batching.prompts import check_prompt
from glowplug.hf.serving.fields import sort_fields

# Logits divided by far less would overflow. Such a temperature is as good as greedy.
_MIN_TEMPERATURE = 1e-5
_MAX_TEMPERATURE = 1e5
# As in transformers' server, unless the model's generation config has more.
_DEFAULT_MAX_TOKENS = 1024
# Each token of a request is searched for its stop strings, in the one thread that answers all.
_MAX_STOP_STRINGS = 32
_MAX_STOP_LENGTH = 1000


def batch_generation_config(model_config: Any) -> Any:
    """Return the generation config of the whole batch, under which each request samples its way.

    transformers makes a logits processor only for a value that has an effect. So these values are
    arbitrary, and every request brings its own.
    """
    config = copy.deepcopy(model_config)
    config.do_sample, config.temperature, config.top_k, config.top_p = True, 0.5, 1, 0.5
    config.num_beams = config.num_return_sequences = 1
    return config


@dataclass(frozen=True)
class Request:
    """A request whose fields have passed the checks.

    Attributes:
        body: The fields that transformers' handler gets.
        sampling: `temperature`, `top_k` and `top_p`, as the manager's `add_request` takes them.
    """

    body: dict[str, Any]
    sampling: dict[str, Any]
    max_tokens: int
    stop: tuple[str, ...]


@dataclass(frozen=True)
class RequestRules:
    """What one server can take. Its methods raise `ValueError` for anything else.

    Attributes:
        max_len: The most tokens of a prompt and its answer.
        defaults: The model's generation config.
    """

    vocab_size: int
    max_len: int
    defaults: Any

    def read(self, body: dict[str, Any]) -> Request:
        """Check a request's JSON, and take what it leaves open from the defaults."""
        passed_on, settings = sort_fields(body)
        default_max_tokens = max(self.defaults.max_new_tokens or 0, _DEFAULT_MAX_TOKENS)
        try:
            check_count("seed", passed_on.get("seed", 0), minimum=-(2**63), maximum=2**64 - 1)
            max_tokens = check_count("max_tokens", settings.get("max_tokens", default_max_tokens))
            sampling = self._sampling(settings)
        except TypeError as error:
            # The server answers a `ValueError` with the status 400.
            raise ValueError(str(error)) from error
        return Request(passed_on, sampling, max_tokens, _check_stop(settings.get("stop", [])))

    def max_new_tokens(self, request: Request, input_ids: list[int]) -> int:
        """Check a request's prompt, and return how long its answer may be."""
        check_prompt(input_ids, self.vocab_size)
        if len(input_ids) >= self.max_len:
            raise ValueError(
                f"the prompt has {len(input_ids)} tokens, and this server takes at most "
                f"{self.max_len} for a prompt and its answer"
            )
        return min(request.max_tokens, self.max_len - len(input_ids))

    def _sampling(self, settings: dict[str, Any]) -> dict[str, Any]:
        def setting(name: str, fallback: float) -> Any:
            value = settings.get(name, getattr(self.defaults, name))
            return fallback if value is None else value

        temperature = _check_number("temperature", setting("temperature", 1.0), _MAX_TEMPERATURE)
        top_p = _check_number("top_p", setting("top_p", 1.0), 1.0)
        top_k = check_count("top_k", setting("top_k", 0), minimum=-1)
        samples = settings.get("do_sample", self.defaults.do_sample or "temperature" in settings)
        if not samples or temperature < _MIN_TEMPERATURE or top_p == 0:
            temperature, top_k = 1.0, 1
        if not 1 <= top_k <= self.vocab_size:
            top_k = self.vocab_size
        return {"temperature": temperature, "top_k": top_k, "top_p": top_p}


def _check_number(name: str, value: Any, maximum: float) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= maximum:
        raise ValueError(f"{name} must be a number from 0 to {maximum:g}, got {value!r:.60}")
    return float(value)


def _check_stop(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list) or not all(isinstance(each, str) for each in strings):
        raise ValueError(f"stop must be a string or a list of strings, got {stop!r:.60}")
    if len(strings) > _MAX_STOP_STRINGS or any(len(each) > _MAX_STOP_LENGTH for each in strings):
        raise ValueError(
            f"stop takes at most {_MAX_STOP_STRINGS} strings of {_MAX_STOP_LENGTH} characters"
        )
    return tuple(filter(None, strings))
