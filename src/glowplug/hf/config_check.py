"""Refuse to reload a transformers model from the files of one that computes differently.

A reload changes only weights. With another `rope_theta`, say, they would fit and give wrong logits.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from glowplug._util.files import find_file, naming, read_mapping

# Fields that do not change what an inference model computes from its weights.
_HARMLESS = re.compile(
    r"_.*|.*_token_(id|ids|index)|.*(dropout|pdrop|drop_path|layerdrop|jitter).*|.*loss.*"
    r"|(torch_)?dtype|initializer_\w+|init_std|output_\w+s|use_cache|return_dict|pretraining_tp"
    r"|architectures|model_type|auto_map|transformers_version|quantization_config"
    r"|id2label|label2id|num_labels|problem_type|chunk_size_feed_forward|cache_implementation"
    r"|(\w+_)?attn_implementation|experts_implementation|tie_word_embeddings|.*_plan"
)
# These scale by the longest sequence. Otherwise that is only a limit.
_ROPE_TYPES_THAT_USE_MAX_LENGTH = ("dynamic", "yarn", "longrope")
_MAX_LENGTH = "max_position_embeddings"
# Parsing a config makes a list with an entry for each layer, so this is compared beforehand.
_DEPTH = "num_hidden_layers"


def read_stored_config(folder: Path) -> dict[str, Any]:
    """Return the folder's config as JSON. It is empty if there is none that describes a model."""
    path = find_file(folder, "config.json")
    stored = {} if path is None else read_mapping(path)
    return stored if "model_type" in stored else {}


def check_same_computation(folder: Path, config: Any, original: Mapping[str, Any]) -> None:
    """Raise `ValueError` if the folder has a config that differs from `config` where it matters.

    `original` is the stored config that the model was loaded with. The user has overridden the
    fields in which it differs from `config`, so the folder may have its values too.
    """
    stored = read_stored_config(folder)
    if not stored:
        return
    with naming(folder / "config.json"):
        differences = _compare(stored, config)
        overridden = _compare(original, config) if differences and original else []
        for name, theirs, ours in differences:
            if (name, theirs, ours) not in overridden:
                raise ValueError(
                    f"it has {name}={theirs!r:.100}, and the model has {ours!r:.100}. A reload "
                    "cannot change that: load the folder anew, or pass check_config=False to keep "
                    "the model's"
                )


def _compare(stored: Mapping[str, Any], config: Any) -> list[tuple[str, Any, Any]]:
    # transformers writes infinity as an object, since JSON has none.
    stored = config._decode_special_floats(stored)
    own = _as_json(config)
    if isinstance(stored.get("text_config"), dict) and "text_config" not in own:
        # A text-only model can load the text decoder of a multimodal checkpoint.
        stored = stored["text_config"]
    if other_depths := list(_differences(stored, own, only=_DEPTH)):
        return other_depths
    try:
        # The model's own class fills in defaults, and reads older spellings.
        parsed = type(config)(**_without_harmless(stored))
    # Its checks raise errors of many types.
    except Exception as error:
        raise ValueError(f"it is no config for this model: {error!s:.300}") from error
    return list(_differences(_as_json(parsed), own))


def _as_json(config: Any) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=str))
    return values


def _without_harmless(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in values.items():
        if key.endswith("_config") and isinstance(value, dict) and not _HARMLESS.fullmatch(key):
            # The type of a part decides its class.
            model_type = {"model_type": value["model_type"]} if "model_type" in value else {}
            kept[key] = _without_harmless(value) | model_type
        elif not _HARMLESS.fullmatch(key):
            kept[key] = value
    return kept


def _differences(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], prefix: str = "", only: str | None = None
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted name and both values of each field that differs."""
    for key, own_value in ours.items():
        # What only one of them has is a note of some tool's, since both have the class's fields.
        if key not in theirs or _HARMLESS.fullmatch(key):
            continue
        value = theirs[key]
        if isinstance(value, dict) and isinstance(own_value, dict):
            yield from _differences(value, own_value, f"{prefix}{key}.", only)
        elif only in (None, key) and value != own_value and not _may_differ(key, ours):
            yield prefix + key, value, own_value


def _may_differ(key: str, config: Mapping[str, Any]) -> bool:
    if key == "vocab_size":
        # The model may have been resized since it was made. The shapes of its weights tell.
        return True
    rope = str(config.get("rope_parameters"))
    return key == _MAX_LENGTH and not any(kind in rope for kind in _ROPE_TYPES_THAT_USE_MAX_LENGTH)
