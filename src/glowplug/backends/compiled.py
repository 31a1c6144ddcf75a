"""What the back ends with compiled GPU kernels share."""

from glowplug.backends.base import Backend
from glowplug.backends.block import BlockPlan, LayerPlans
from glowplug.formats import get_format
from glowplug.jit.runtime import Runtime
from glowplug.ops import GemmSpec, Spec
from glowplug.ops.block import BlockSpec


def suits_cublas(spec: Spec) -> bool:
    """Whether torch's own matrix product is the best kernel for `spec`."""
    if not isinstance(spec, GemmSpec) or spec.batch_invariant:
        return False
    return not get_format(spec.format).quantized


class CompiledBackend(Backend):
    def why_not_by_default(self, spec: Spec, runtime: Runtime | None) -> str | None:
        if runtime is None:
            # `plan` has the better reason.
            return None
        if runtime.device.type == "cpu":
            return 'the interpreter is for tests, and runs only with backend="triton"'
        if suits_cublas(spec):
            return "unquantized GEMM goes to cuBLAS, which needs no compiling"
        return None

    def plan_block(self, spec: BlockSpec, plans: LayerPlans, runtime: Runtime | None) -> BlockPlan:
        # Whichever of them runs the layers, the work between those is done by our Triton kernels.
        from glowplug.backends.triton.block.plan import TritonBlock
        from glowplug.backends.triton.block.split import SplitTritonBlock

        assert runtime is not None
        if spec.ranks > 1:
            return SplitTritonBlock(spec, plans, runtime)
        return TritonBlock(spec, plans, runtime)
