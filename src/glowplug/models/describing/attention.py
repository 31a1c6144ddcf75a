"""Show that a model's attention is plain: causal, within a window, over keys that it caches.

Paged attention runs a decoder with no cache and no mask, and gives it only its positions. That is
right if all of these hold:

1. Each block hands its keys and values to the cache, and what comes back, unchanged, to
   transformers' attention interface. It does nothing else with the cache.
2. The mask is causal, with at most a window, and reaches that interface unchanged. The cache
   drops no key that the mask shows.
3. The family's own attention function is the one that `PagedAttention` computes.
4. Around those calls, a step without the cache and the mask computes the same as a step with them.
   That is tried for a short prefill, and for a decode step far into a sequence.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from glowplug.models.describing.attention_function import check_functions
from glowplug.models.describing.tracing import (
    META,
    TRACING,
    NotShown,
    Trace,
    running,
    set_in_configs,
)
from glowplug.models.latent import is_latent_attention, latent_fields, why_not_absorbed

# In a traced step, the second row's first tokens are padding.
_NUM_ROWS, _NUM_PADDED, _FIRST_POSITION = 2, 2, 11
# The name of the cache argument, in newer and in older transformers.
_CACHE_ARGUMENTS = ("cache", "past_key_values")
# transformers makes no mask for an implementation that has registered none, as Glowplug's has not.
_WITHOUT_MASK = f"{TRACING}_without_mask"
# Paged attention must be handed this by the decoder.
_STEP = "glowplug_step"
_KNOWN_OPTIONS = {"scaling", "sliding_window", "softcap", "s_aux", "dropout", "is_causal"}
# Modules pass these on, and no attention function uses them for a plain batch.
_IDLE_OPTIONS = {_STEP, "position_ids", "cache_position", "use_cache", "return_dict"}
# These kinds of RoPE read the largest position on the host. Their steps are never captured.
_ROPE_TYPES_WITHOUT_GRAPHS = ("dynamic", "longrope")
# The attention function is tried on values, for all heads.
_MAX_HEADS = 2**12
_NO_INTERFACE = "it does not go through transformers' attention interface"

_current_run: ContextVar["_Run"] = ContextVar("current_run")


class _Lengths(NamedTuple):
    """The tokens in each row of a traced step."""

    cached: int
    new: int


_PREFILL = _Lengths(cached=_FIRST_POSITION, new=3)
# What a model derives from its cache's length, such as a temperature, may change only this late.
# The step is still given small positions: paged attention passes those on, whatever they are.
_LATE_DECODE = _Lengths(cached=2**20 + _FIRST_POSITION, new=1)


def read_attention(
    model: Any, decoder: Any, attentions: Mapping[str, nn.Module], blocks: list[nn.Module]
) -> dict[str, dict[str, Any]]:
    """Return, by path, the fields of each module's spec. Raises `NotShown`.

    `model` must be on the meta device. It is good for nothing afterwards.
    """
    if not attentions:
        raise NotShown("it has no module of attention that Glowplug recognises")
    parameters = inspect.signature(type(decoder).forward).parameters
    cache_name = next((name for name in _CACHE_ARGUMENTS if name in parameters), None)
    if cache_name is None or "position_ids" not in parameters:
        raise NotShown("its decoder takes no cache, or no positions")
    if "logits_to_keep" in parameters:
        raise NotShown("its later blocks may run on only some of the positions")

    for module in filter(is_latent_attention, attentions.values()):
        if reason := why_not_absorbed(module):
            raise NotShown(reason)
        # As `hf/latent.py` does, hand the cached latents on to attention as they are.
        vars(module)["expand_kv"] = lambda latent, k_rope: (latent, k_rope)

    fields = _trace_step(model, decoder, blocks, cache_name, _PREFILL)
    if fields.keys() != set(attentions.values()):
        raise NotShown(_NO_INTERFACE)
    if _trace_step(model, decoder, blocks, cache_name, _LATE_DECODE) != fields:
        raise NotShown("its attention changes with the length of a sequence")
    _check_cache_windows(decoder, fields)
    check_functions(fields)
    return {path: fields[module] for path, module in attentions.items()}


def _trace_step(
    model: Any, decoder: Any, blocks: list[nn.Module], cache_name: str, lengths: _Lengths
) -> dict[nn.Module, dict[str, Any]]:
    """Run a step as transformers does, and as paged attention would. Return the specs' fields."""
    held_before = _held_tensors(decoder)
    set_in_configs(model, "_attn_implementation", TRACING)
    stock = _Run(lengths, has_cache=True)
    with _noting_blocks(stock, blocks):
        stock.call(model, cache_name)
    if not stock.fields:
        raise NotShown(_NO_INTERFACE)
    if _held_tensors(decoder) != held_before:
        raise NotShown("it keeps a state other than keys and values")

    set_in_configs(model, "_attn_implementation", _WITHOUT_MASK)
    # Some families spread their default positions over the rows, which changes no value.
    for num_position_rows in 1, _NUM_ROWS:
        paged = _Run(lengths, has_cache=False)
        decoder.forward = _as_paged(decoder, paged, cache_name, num_position_rows)
        paged.call(model, cache_name)
        del decoder.forward
        if paged.fingerprint == stock.fingerprint:
            break
    else:
        raise NotShown("it takes more from the cache or the mask than attention does")
    if paged.trace.waits_for_host and not _has_rope_without_graphs(decoder):
        raise NotShown("a step copies values between the host and the device")
    return stock.fields


class _Run:
    """One traced step of the model, as transformers runs it or as paged attention would.

    Attributes:
        fields: For each attention module that has been called, the fields of its spec.
        fingerprint: That of the model's output.
    """

    def __init__(self, lengths: _Lengths, *, has_cache: bool) -> None:
        self.lengths = lengths
        self.trace = Trace()
        self.has_cache = has_cache
        self.is_in_block = False
        self.fields: dict[nn.Module, dict[str, Any]] = {}
        self.fingerprint = 0
        # By `id`, each tensor that the cache has returned, with the one that it was given.
        self.cached: dict[int, tuple[Tensor, Tensor]] = {}
        # By `id`, each mask with its window, or with the reason why it is no plain one.
        self.masks: dict[int, tuple[Tensor, int | str | None]] = {}

    def call(self, model: Any, cache_name: str) -> None:
        num_cached, num_new = self.lengths
        token = _current_run.set(self)
        try:
            with running(self.trace, "a step"):
                mask = torch.ones(_NUM_ROWS, num_cached + num_new, dtype=torch.long)
                mask[1, :_NUM_PADDED] = 0
                input_ids = torch.arange(_NUM_ROWS * num_new).view(_NUM_ROWS, num_new) + 3
                arguments: dict[str, Any] = {cache_name: _WatchedCache()}
                if num_cached != _FIRST_POSITION:
                    arguments["position_ids"] = self.positions(_NUM_ROWS)
                output = model(
                    input_ids=self.trace.pose(input_ids),
                    attention_mask=self.trace.pose(mask),
                    use_cache=True,
                    return_dict=True,
                    **arguments,
                )
                self.fingerprint = self.trace.fingerprint(output[0])
        finally:
            _current_run.reset(token)

    def positions(self, num_rows: int) -> Tensor:
        positions = torch.arange(_FIRST_POSITION, _FIRST_POSITION + self.lengths.new)
        return self.trace.pose(positions.expand(num_rows, -1))

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        if self.has_cache:
            if id(k) not in self.cached or id(v) not in self.cached:
                raise NotShown("it does not attend to its keys and values as it has cached them")
            k, v = self.cached.pop(id(k))[1], self.cached.pop(id(v))[1]
            if module in self.fields:
                raise NotShown("a module of attention runs more than once in a step")
            if q.shape[2] != self.lengths.new:
                raise NotShown("it has not one query for each token")
            self.fields[module] = _spec_fields(module, q, k, v, self._window_of(mask), options)
        elif _STEP not in options:
            raise NotShown("its decoder does not pass keyword arguments on to attention")
        num_rows, num_heads, num_new, _ = q.shape
        value_dim = module.v_head_dim if is_latent_attention(module) else v.shape[-1]
        known = {name: options.get(name) for name in _KNOWN_OPTIONS}
        shape = (num_rows, num_new, num_heads, value_dim)
        return self.trace.derive(shape, q.dtype, id(module), q, k, v, known)

    def _window_of(self, mask: Any) -> int | None:
        if id(mask) not in self.masks:
            raise NotShown("it makes or changes its own mask")
        _, window = self.masks[id(mask)]
        if isinstance(window, str):
            raise NotShown(window)
        return window


class _WatchedCache(DynamicCache):
    """Claims to hold some tokens, and lets a block do nothing but add its keys and values."""

    def __getattribute__(self, name: str) -> Any:
        if name != "update" and not name.startswith("__") and _current_run.get().is_in_block:
            raise NotShown("its blocks use the cache for more than keys and values")
        return super().__getattribute__(name)

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        run = _current_run.get()
        grown = []
        for new in key_states, value_states:
            shape = (*new.shape[:-2], run.lengths.cached + new.shape[-2], new.shape[-1])
            grown.append(run.trace.derive(shape, new.dtype, "cached", new))
            run.cached[id(grown[-1])] = grown[-1], new
        return grown[0], grown[1]

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return _current_run.get().lengths.cached

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return sum(_current_run.get().lengths), 0


@contextmanager
def _noting_blocks(run: _Run, blocks: list[nn.Module]) -> Iterator[None]:
    handles = []
    for block in blocks:
        handles += [
            block.register_forward_pre_hook(lambda *_: setattr(run, "is_in_block", True)),
            block.register_forward_hook(lambda *_: setattr(run, "is_in_block", False)),
        ]
    yield
    for handle in handles:
        handle.remove()


def _as_paged(
    decoder: Any, run: _Run, cache_name: str, num_position_rows: int
) -> Callable[..., Any]:
    """Return a `forward` that calls the decoder's own as `hf/decoder.py` does."""
    _, *names = inspect.signature(type(decoder).forward).parameters

    def forward(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        for name in (*_CACHE_ARGUMENTS, "attention_mask", "use_cache", "return_dict"):
            arguments.pop(name, None)
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = run.positions(num_position_rows)
        arguments |= {"use_cache": False, "return_dict": True, _STEP: object()}
        output = type(decoder).forward(decoder, **arguments)
        return type(output)(**{**output, cache_name: None})

    return forward


def _check_cache_windows(decoder: Any, fields: Mapping[Any, Mapping[str, Any]]) -> None:
    """transformers' cache may drop keys that the mask would show, as Moshi's does."""
    layers = DynamicCache(config=decoder.config).layers
    for module, module_fields in fields.items():
        layer = layers[module.layer_idx] if module.layer_idx < len(layers) else None
        kept = getattr(layer, "sliding_window", None)
        if kept is not None and (module_fields.get("window") or math.inf) > kept:
            raise NotShown("its cache has a window that its mask lacks")


def _held_tensors(decoder: nn.Module) -> list[int]:
    """Identify the tensors that modules hold. RoPE may replace its frequencies at any step."""
    return [
        id(value)
        for module in decoder.modules()
        if not hasattr(module, "rope_type")
        for value in (*vars(module).values(), *module._buffers.values())
        if isinstance(value, Tensor)
    ]


def _has_rope_without_graphs(decoder: nn.Module) -> bool:
    rope_types = " ".join(str(getattr(module, "rope_type", "")) for module in decoder.modules())
    return any(kind in rope_types for kind in _ROPE_TYPES_WITHOUT_GRAPHS)


def _spec_fields(
    module: Any, q: Tensor, k: Tensor, v: Tensor, window: int | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """q, k, v: `[batch, heads, positions, head_dim]`, for the new positions."""
    for name, value in options.items():
        is_unset = value is None or value is False
        if not is_unset and name not in _KNOWN_OPTIONS | _IDLE_OPTIONS:
            raise NotShown(f"its attention takes {name}")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise NotShown("attention that is not causal is not supported")
    if options.get("dropout"):
        raise NotShown("its attention has dropout in inference too")
    if (options.get("sliding_window") or window) != window:
        raise NotShown("its mask and its attention have different windows")
    if is_latent_attention(module):
        fields = latent_fields(module)
        has_more = window or options.get("softcap") or options.get("s_aux") is not None
        if has_more or options.get("scaling") != fields["scale"]:
            raise NotShown("latent attention with a window, a softcap or sinks is not supported")
        return fields

    _, num_heads, num_new, head_dim = q.shape
    num_kv_heads = k.shape[1]
    if k.shape != v.shape or k.shape != (_NUM_ROWS, num_kv_heads, num_new, head_dim):
        raise NotShown("its keys and values are not of the queries' size")
    if num_heads > _MAX_HEADS:
        raise NotShown(f"it has more than {_MAX_HEADS} heads")
    if num_heads % num_kv_heads:
        raise NotShown("its queries are not grouped by KV head")
    scale, softcap = options.get("scaling"), options.get("softcap") or None
    for number in scale, softcap:
        if number is not None and not (type(number) in (int, float) and 0 < number < math.inf):
            raise NotShown("its scale or its softcap is no positive number")
    sinks = options.get("s_aux")
    if sinks is not None and sinks is not module._parameters.get("sinks"):
        raise NotShown("it computes its sinks")
    return {
        "num_heads": num_heads,
        "num_kv_heads": num_kv_heads,
        "head_dim": head_dim,
        "scale": None if scale in (None, head_dim**-0.5) else float(scale),
        "window": window,
        "softcap": None if softcap is None else float(softcap),
        "sinks": sinks is not None,
    }


def _find_window(is_visible: Callable[..., Tensor], window: int | None) -> int | str | None:
    """Return `window` if that is all that the mask adds to causality, and otherwise a reason."""
    reach = window or 2**20
    queries = torch.tensor([0, 1, 5, reach - 1, reach, reach + 1, 2 * reach + 3])[:, None]
    distances = torch.tensor([-7, -1, 0, 1, 4, reach // 2, reach - 1, reach, reach + 1, 2 * reach])
    keys = (queries - distances).clamp_min(0)
    expected = keys <= queries
    if window is not None:
        expected &= queries - keys < window
    zero = torch.zeros((), dtype=torch.long)
    visible = is_visible(zero, zero, queries, keys)
    if visible.is_meta or not torch.equal(visible.expand_as(expected), expected):
        return "its mask is neither causal nor a sliding window"
    return window


def _attention_stand_in(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _current_run.get().attend(module, q, k, v, attention_mask, options), None


def _mask_stand_in(mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    run = _current_run.get()
    shape = (_NUM_ROWS, 1, run.lengths.new, sum(run.lengths))
    mask = torch.zeros(shape, device=META)
    if options.get("use_vmap"):
        run.masks[id(mask)] = mask, "it adds rules of its own to the mask"
    else:
        run.masks[id(mask)] = mask, _find_window(mask_function, options.get("local_size"))
    return mask


AttentionInterface.register(TRACING, _attention_stand_in)
AttentionInterface.register(_WITHOUT_MASK, _attention_stand_in)
AttentionMaskInterface.register(TRACING, _mask_stand_in)
