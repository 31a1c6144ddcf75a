"""Plain PyTorch. It runs anywhere and, like the kernels, never reads a device value on the host."""

from glowplug.backends.base import Plan
from glowplug.backends.torch.attention import TorchAttention
from glowplug.backends.torch.weighted import TorchGemm, TorchMoe
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec


def plan(spec: Spec, runtime: Runtime | None) -> Plan:
    plans: dict[str, type] = {"gemm": TorchGemm, "attention": TorchAttention, "moe": TorchMoe}
    return plans[spec.op](spec, runtime)
