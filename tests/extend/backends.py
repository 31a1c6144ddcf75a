"""Small back ends, written as a third party would."""

from dataclasses import dataclass

import glowplug as gp
from glowplug.extend import Backend, Layout, Plan, Refusal


@dataclass(frozen=True)
class Transposed(Layout):
    def pack(self, weight):
        return {"values": weight.values.T.contiguous()}

    def unpack(self, packed, shape):
        return {"values": packed["values"].T}


class DensePlan(Plan):
    layout = Transposed()

    def run(self, buffers, x):
        y = x.float() @ buffers["weight_values"].float()
        return (y + buffers.get("bias", 0)).to(x.dtype)


class Dense(Backend):
    """Runs unquantized GEMM only, from a layout of its own."""

    def __init__(self, plan_class=DensePlan):
        self.plan_class = plan_class

    def plan(self, spec, runtime):
        if not isinstance(spec, gp.GemmSpec) or spec.format != "bf16":
            raise Refusal(f"dense needs an unquantized GEMM; this is {spec}")
        return self.plan_class(spec, runtime)
