"""Compile a binary as far as PTX, and keep the result on disk."""

import json
import uuid
from dataclasses import asdict, dataclass
from typing import Any

from glowplug.cache.folders import cache_folder
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.toolchain import backend_for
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
    ptx = _compile(recipe, target)
    # Other test workers may be looking for this file, so it must appear whole.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    draft.write_text(json.dumps(asdict(ptx)))
    draft.replace(path)
    return ptx


def _compile(recipe: compiler.Recipe, target: Target) -> Ptx:
    """Run the stages of `triton.compile`, but for the last one, which is the assembler."""
    from triton._C.libtriton import ir

    backend = backend_for(target.arch)
    options = backend.parse_options(recipe.options)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, recipe.source.language)
    del stages["cubin"]

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = recipe.source.make_ir(
        backend.target,
        options,
        backend.get_codegen_implementation(options),
        backend.get_module_map(),
        context,
    )
    metadata = {"target": backend.target, **vars(options)}
    for stage in stages.values():
        module = stage(module, metadata)
    return Ptx(recipe.key, module, metadata["shared"])
