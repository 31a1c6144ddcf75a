"""Compare a family's own attention function with the usual formula, on random values."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import torch

from glowplug.models.describing.tracing import NotShown

_TOLERANCE = 1e-4
# The function takes any size of head, and a small one bounds the work.
_NUM_QUERIES, _HEAD_DIM = 3, 8
# The keys of a long sequence, in all heads together.
_MAX_KEYS = 2**19
# The larger scale reaches a softcap or a clamp that the function takes from its module.
_SMALL_SCALE, _LARGE_SCALE = 0.4, 4.0
_SOFTCAP = 1.5


def check_functions(fields_by_module: Mapping[Any, Mapping[str, Any]]) -> None:
    """Raise `NotShown` unless each module's function computes what its spec's fields say."""
    kinds = {}
    for module, fields in fields_by_module.items():
        _compare(module, fields, num_keys=_NUM_QUERIES, scale=_SMALL_SCALE)
        kinds[type(module), str(fields)] = module, fields
    for module, fields in kinds.values():
        _compare(module, fields, num_keys=_MAX_KEYS // fields["num_heads"], scale=_LARGE_SCALE)


def _compare(module: Any, fields: Mapping[str, Any], *, num_keys: int, scale: float) -> None:
    function = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if function is None:
        raise NotShown("it has no attention function to compare with")
    generator = torch.Generator().manual_seed(0)
    num_heads = fields["num_heads"]
    num_kv_heads = fields.get("num_kv_heads", num_heads)
    q, k, v = (
        torch.randn(1, *size, _HEAD_DIM, generator=generator, dtype=torch.float32, device="cpu")
        for size in ((num_heads, _NUM_QUERIES), (num_kv_heads, num_keys), (num_kv_heads, num_keys))
    )
    mask = q.new_full((1, 1, _NUM_QUERIES, num_keys), -torch.inf).triu(num_keys - _NUM_QUERIES + 1)
    sinks = q.new_full((num_heads,), -torch.inf)
    options: dict[str, Any] = {"scaling": scale, "dropout": 0.0}
    if fields.get("softcap") is not None:
        options["softcap"] = _SOFTCAP
    if fields.get("sinks"):
        options["s_aux"] = sinks.normal_(generator=generator)
        module = copy.copy(module)
        module._parameters = module._parameters | {"sinks": sinks}

    with torch.autocast("cpu", enabled=False):
        group_size = num_heads // num_kv_heads
        scores = q @ k.repeat_interleave(group_size, dim=1).mT * scale
        if "softcap" in options:
            scores = _SOFTCAP * torch.tanh(scores / _SOFTCAP)
        sink_scores = sinks.view(1, -1, 1, 1).expand(1, -1, _NUM_QUERIES, 1)
        weights = torch.cat([scores + mask, sink_scores], -1).softmax(-1)[..., :-1]
        expected = weights @ v.repeat_interleave(group_size, dim=1)
        try:
            theirs, _ = function(module, q, k, v, mask, **options)
            is_same = torch.allclose(theirs.transpose(1, 2), expected, atol=_TOLERANCE)
        # It needs more than it was given, such as a weight of its module's.
        except Exception:
            is_same = False
    if not is_same:
        raise NotShown("its attention function is not the usual one")
