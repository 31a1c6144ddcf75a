"""The one real model that tests download."""

import functools
import os

import pytest

from tests.hf.support import transformers  # noqa: F401

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def _download() -> str | Exception:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(SMOL, allow_patterns=["*.safetensors", "*.json", "merges.txt"])
        # With no network, the hub's client returns whatever part of the model it has.
        os.stat(os.path.join(folder, "model.safetensors"))
    except Exception as error:
        return error
    return folder


def smol_folder() -> str:
    """Skip the test if the model is neither in the hub's cache nor to be had."""
    if isinstance(found := _download(), Exception):
        pytest.skip(f"the hub did not give {SMOL}: {type(found).__name__}: {found!s:.200}")
    return found
