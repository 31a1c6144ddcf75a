"""Keep transformers from fetching configs, weights or kernels while it builds a model."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers.integrations import hub_kernels

# timm reads the config of such a model from the hub or from a folder.
_TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:", "local_dir:")
# With one of these among its arguments, timm fetches or unpickles weights.
_TIMM_WEIGHT_KEYS = ("checkpoint_path", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay")


def key_that_fetches(table: Mapping[str, Any], *, is_nested: bool) -> str | None:
    """Return a key of a vision model's config for which transformers or timm would read more."""
    for key in "architecture", "backbone":
        if str(table.get(key)).lower().startswith(_TIMM_SOURCES):
            return key
    for key in "model_args", "backbone_kwargs":
        arguments = table.get(key)
        if isinstance(arguments, dict) and any(map(arguments.get, _TIMM_WEIGHT_KEYS)):
            return key
    # transformers looks such a name up on the hub. A model that generates text has none at the top.
    is_looked_up = (
        table.get("backbone_config") is None and table.get("model_type") != "timm_backbone"
    )
    return "backbone" if is_nested and is_looked_up and table.get("backbone") else None


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Refuse this thread's requests for kernels from the hub. Hold `skeleton.building` meanwhile.

    With the package `kernels` installed, GPT-Neo's module asks for some as it is imported, and
    RWKV's constructor if it finds a GPU. Both do without them.
    """
    thread = threading.get_ident()

    def refuse(get_kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            raise FileNotFoundError("no kernel is fetched to describe a model")
        return get_kernel(*args, **kwargs)

    # `hub_kernels` has imported that package, if it is there.
    modules: list[Any] = [hub_kernels, sys.modules.get("kernels")]
    originals = {each: each.get_kernel for each in modules if hasattr(each, "get_kernel")}
    try:
        for module, original in originals.items():
            module.get_kernel = partial(refuse, original)
        yield
    finally:
        for module, original in originals.items():
            module.get_kernel = original
