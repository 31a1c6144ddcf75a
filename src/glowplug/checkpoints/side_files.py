"""The files in which GPTQ's and AWQ's exporters keep their config, beside `config.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glowplug._util.files import find_file, read_mapping

# Early releases wrote only these files, and named no method in them.
_FILE_OF_METHOD = {"gptq": "quantize_config.json", "awq": "quant_config.json"}
_WIDTH_KEYS = {"bits", "w_bit"}


def with_side_file(section: Any, folder: Path) -> Any:
    """Return a config's `quantization_config`, completed from the exporter's own file.

    Raises:
        ValueError: The file is malformed, or the two name different versions of GPTQ.
    """
    if section and not isinstance(section, Mapping):
        return section
    for method, name in _FILE_OF_METHOD.items():
        if section and str(section.get("quant_method")).lower() not in _FILE_OF_METHOD:
            break
        path = find_file(folder, name)
        if path is None or _WIDTH_KEYS.isdisjoint(own := read_mapping(path)):
            continue
        stated = {key: value for key, value in (section or {}).items() if value is not None}
        if len({_layout_of(own), _layout_of(stated)} - {None}) > 1:
            raise ValueError(f"{path} and config.json name different layouts of the weights")
        return {"quant_method": method, **own, **stated}
    return section


def _layout_of(config: Mapping[str, Any]) -> str | None:
    layout = config.get("checkpoint_format") or config.get("format")
    return None if layout is None else str(layout).lower()
