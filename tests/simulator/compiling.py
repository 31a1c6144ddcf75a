"""Compile a binary as far as PTX, and keep the result on disk."""

import json
import uuid
from dataclasses import asdict, dataclass

from glowplug.cache.folders import cache_folder
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.stages import run_stages
from glowplug.target import Target


@dataclass(frozen=True)
class Ptx:
    """`key` is the key of the cubin that Glowplug builds from the same recipe."""

    key: str
    text: str
    shared_bytes: int


def ptx_for(binary: Binary, target: Target) -> Ptx:
    """Return the PTX from the cache folder, or else from the compiler."""
    recipe = compiler.recipe_for(binary, target)
    path = cache_folder() / "ptx" / f"{recipe.key}.json"
    if path.exists():
        return Ptx(**json.loads(path.read_text()))
    code, metadata = run_stages(recipe.source, recipe.options, target.arch, last="ptx")
    ptx = Ptx(recipe.key, code["ptx"], metadata["shared"])
    # Other test workers may be looking for this file, so it must appear whole.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    draft.write_text(json.dumps(asdict(ptx)))
    draft.replace(path)
    return ptx
