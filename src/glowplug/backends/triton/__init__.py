"""Our own Triton kernels. Triton itself is imported only once a spec gets past the refusals."""

import importlib

import torch

from glowplug.backends.protocol import Plan, Refusal
from glowplug.backends.triton.tables import Table, architectures, load_table
from glowplug.checks import dtype_name
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec


def plan(spec: Spec, runtime: Runtime | None, table: Table | None = None) -> Plan:
    """`table` replaces the variant table in force, so that the tuner can try its candidates."""
    if runtime is None:
        raise Refusal(
            "Triton needs an NVIDIA GPU, or meta tensors inside glowplug.offline(); "
            "this device is neither"
        )
    target, known = runtime.target, architectures()
    if target.arch not in known:
        names = ", ".join(f"SM{arch}" for arch in known)
        raise Refusal(f"Triton's kernels need one of {names}; {target} is SM{target.arch}")
    if spec.dtype not in (torch.bfloat16, torch.float16):
        raise Refusal(f"Triton needs bfloat16 or float16; the dtype is {dtype_name(spec.dtype)}")
    module = importlib.import_module(f"{__name__}.{spec.op}")
    kind = getattr(module, f"Triton{spec.op.capitalize()}")
    return kind(spec, runtime, table or load_table(target.arch))
