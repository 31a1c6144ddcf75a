"""Plain PyTorch. It runs anywhere and, like the kernels, never reads a device value on the host."""

from glowplug.backends.base import Backend, Plan, Refusal
from glowplug.backends.compiled import suits_cublas
from glowplug.backends.torch.attention import TorchAttention
from glowplug.backends.torch.base import TorchPlan
from glowplug.backends.torch.delta_net import TorchDeltaNet
from glowplug.backends.torch.latent_attention import TorchLatentAttention
from glowplug.backends.torch.weighted import TorchGemm, TorchMoe
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.spec import is_batch_invariant

# The plan class of each op, by the op's name.
PLANS: dict[str, type[TorchPlan]] = {
    "gemm": TorchGemm,
    "attention": TorchAttention,
    "moe": TorchMoe,
    "latent_attention": TorchLatentAttention,
    "delta_net": TorchDeltaNet,
}


class TorchBackend(Backend):
    # The last resort.
    before = None

    def plan(self, spec: Spec, runtime: Runtime | None) -> Plan:
        if is_batch_invariant(spec):
            raise Refusal(
                "torch is not batch invariant: its products and sums choose their kernels by the "
                "size of the batch"
            )
        if spec.op not in PLANS:
            raise Refusal(f"torch has no plan for the op {spec.op}")
        return PLANS[spec.op](spec, runtime)

    def is_slow_for(self, spec: Spec) -> bool:
        return not suits_cublas(spec)
