import os
import re
import subprocess
from pathlib import Path

import pytest
import triton.backends.nvidia

from tests.support import python

pytestmark = pytest.mark.triton_version


def build_libcuda(folder):
    """Compile `libcuda.c`, with every other function that Triton names doing nothing."""
    backend = Path(next(iter(triton.backends.nvidia.__path__)))
    source = "".join((backend / name).read_text() for name in ("driver.c", "driver.py"))
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", source)))
    rest = folder / "rest.c"
    weak = "__attribute__((weak)) int {}() {{ return 0; }}\n".format
    rest.write_text("".join(weak(name) + weak(f"{name}_v2") for name in names))
    sources = Path(__file__).with_name("libcuda.c"), rest
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*command, *sources, "-o", folder / "libcuda.so.1"], check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return {"LD_LIBRARY_PATH": folder, "TRITON_LIBCUDA_PATH": folder}


def test_warmup_loads_every_binary_and_launches_pass_the_right_bytes(tmp_path):
    # An empty cache, since only a fresh compile keeps the PTX that the check reads. Triton's own
    # cannot be made, as under a read-only HOME.
    caches = {"GLOWPLUG_CACHE_DIR": tmp_path, "TRITON_CACHE_DIR": tmp_path / "rest.c" / "cache"}
    result = python("-m", "tests.jit.stub_driver", **caches, **build_libcuda(tmp_path))
    assert result.stderr.count("RuntimeWarning: cannot write the cache") == 1
