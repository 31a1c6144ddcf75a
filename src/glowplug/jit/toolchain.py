"""What a Triton binary depends on, besides its own source and settings.

Triton's own key holds a hash of its compiled library. That takes half a second at each start, and
differs between the wheels of one release, although they build the same binaries.
"""

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

# See `reuses_wgmma_registers`.
_FIRST_SOUND_PTXAS = 13, 3


def triton_version() -> tuple[int, int]:
    import triton

    major, minor = triton.__version__.split(".")[:2]
    return int(major), int(minor)


def digest_of_sources(files: Iterable[Path]) -> str:
    """Return one short checksum of all the files."""
    whole = hashlib.sha256()
    for file in sorted(files):
        whole.update(file.read_bytes())
    return whole.hexdigest()[:16]


@cache
def _triton_build() -> str:
    """Return a checksum that tells apart builds of Triton with one version number."""
    import triton
    from triton.runtime.cache import triton_key

    package = Path(triton.__file__).parent
    if not package.with_name(f"triton-{triton.__version__}.dist-info").is_dir():
        # This is no release, so its version does not tell which compiler it is.
        return hashlib.sha256(triton_key().encode()).hexdigest()[:16]
    patterns = "compiler/*.py", "backends/nvidia/*.py", "backends/nvidia/*.c", "language/**/*.py"
    return digest_of_sources(file for pattern in patterns for file in package.glob(pattern))


def backend_for(arch: int) -> Any:
    """Return Triton's compiler back end for an NVIDIA architecture."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    return make_backend(GPUTarget("cuda", arch, 32))


@cache
def _assembler(arch: int) -> str:
    """Return the lines of `ptxas --version` that name its release."""
    lines = backend_for(arch).hash().removesuffix(f"-{arch}").splitlines()
    return "; ".join(
        line for line in lines if not line.startswith(("ptxas:", "Copyright", "Built on"))
    )


def ptxas_release(arch: int) -> tuple[int, int] | None:
    """Return the major and minor release of the assembler for `arch`, if it names one."""
    found = re.search(r"release (\d+)\.(\d+)", _assembler(arch))
    return None if found is None else (int(found[1]), int(found[2]))


def reuses_wgmma_registers(arch: int) -> bool:
    """Whether the assembler for `arch` may overwrite an operand of a `wgmma` that still runs.

    ptxas before 13.3 does so when a product with its left operand in registers runs on into a
    loop's next step, and the sums come out wrong (triton-lang/triton#11781). Only the assembler
    decides, and not the driver, so a cache that was built with no GPU suits every server.
    """
    if arch != 90:
        return False
    release = ptxas_release(arch)
    return release is None or release < _FIRST_SOUND_PTXAS


def toolchain(arch: int) -> dict[str, str]:
    """Return the tools and environment variables that are part of every binary's key."""
    import triton
    from triton._C.libtriton import get_cache_invalidating_env_vars

    return {
        "triton": triton.__version__,
        "triton build": _triton_build(),
        "ptxas": _assembler(arch),
        **get_cache_invalidating_env_vars(),
    }


def described_toolchain(arch: int) -> dict[str, str]:
    """Return what a cache entry records of its origin, so that a later miss can be explained."""
    return {**toolchain(arch), "kernel sources": _kernel_sources()}


@cache
def _kernel_sources() -> str:
    """Checksum the shipped kernels. No key holds this: most changes leave most binaries valid."""
    return digest_of_sources(Path(__file__).parents[1].glob("backends/triton/kernels/*.py"))
