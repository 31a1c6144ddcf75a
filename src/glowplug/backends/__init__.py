"""The back ends. `base.py` has their contract, and `registry.py` their order of preference."""

from glowplug.backends import b12x, registry, torch, triton
from glowplug.backends.registry import backend_names, get_backend, open_cache
from glowplug.backends.versions import library_versions

__all__ = ["backend_names", "get_backend", "library_versions", "open_cache"]

registry.add("torch", torch.TorchBackend())
registry.add("triton", triton.TritonBackend(), before="torch")
registry.add("b12x", b12x.B12xBackend(), before="triton")
