"""Run the stages of Triton's compiler, without the bookkeeping for Triton's own cache.

Around those stages, `triton.compile` hashes Triton's whole library, during which no thread can
compile, and prints the IR after each stage. We have our own cache, and keep only the last results.
"""

import json
from pathlib import Path
from typing import Any

from glowplug.jit.toolchain import backend_for, triton_version

# The last release whose `triton.compile` is known to do nothing else that a binary depends on.
_NEWEST_KNOWN_TRITON = 3, 8
# Triton cuts file names here too, to stay within the file system's limit.
_LONGEST_NAME = 150


def needs_triton_compile() -> bool:
    """Whether this Triton is too new, or was asked to report, dump or replace what it compiles."""
    from triton import knobs

    asked = knobs.compilation
    is_watched = asked.listener or asked.dump_ir or asked.override or asked.use_ir_loc
    return bool(is_watched) or triton_version() > _NEWEST_KNOWN_TRITON


def compile_into(folder: Path, source: Any, options: dict[str, Any], arch: int, key: str) -> Any:
    """Return the `CompiledKernel` that `triton.compile` would, with its files in `folder`."""
    from triton.compiler import CompiledKernel

    code, metadata = run_stages(source, options, arch, last="cubin")
    contents = {
        "ptx": code["ptx"].encode(),
        "cubin": code["cubin"],
        "json": json.dumps({"hash": key, **metadata}, default=vars).encode(),
    }
    paths = {}
    for suffix, data in contents.items():
        path = folder / f"{source.name[:_LONGEST_NAME]}.{suffix}"
        path.write_bytes(data)
        paths[path.name] = str(path)
    return CompiledKernel(source, paths, key)


def run_stages(
    source: Any, options: dict[str, Any], arch: int, last: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Compile up to the stage `last`, and return the code and Triton's metadata.

    The code is by stage: text for "llir" and "ptx", and bytes for "cubin".
    """
    import triton
    from triton._C.libtriton import get_cache_invalidating_env_vars, ir

    backend = backend_for(arch)
    # Triton would build an overflow check for each integer operation, and then drop them all.
    settings = backend.parse_options({**options, "sanitize_overflow": False})
    stages: dict[str, Any] = {}
    backend.add_stages(stages, settings, source.language)

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(
        backend.target,
        settings,
        backend.get_codegen_implementation(settings),
        backend.get_module_map(),
        context,
    )
    metadata = {
        "target": backend.target,
        "triton_version": triton.__version__,
        **vars(settings),
        **get_cache_invalidating_env_vars(),
    }
    code: dict[str, Any] = {}
    for name, stage in stages.items():
        module = stage(module, metadata)
        if isinstance(module, str | bytes):
            code[name] = module
        if name == last:
            break
    return code, metadata
