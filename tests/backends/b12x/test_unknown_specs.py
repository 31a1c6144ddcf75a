"""A format or an op that b12x's plans do not know is refused. This needs no b12x."""

from unittest import mock

import pytest

import glowplug as gp
from glowplug.backends.b12x.gemm import B12xGemm
from glowplug.backends.b12x.limits import check_limits
from glowplug.backends.b12x.moe import B12xMoe
from glowplug.backends.base import Refusal
from glowplug.jit.runtime import offline_runtime
from glowplug.ops import Spec


@pytest.mark.parametrize(
    ("plan_class", "spec"),
    [
        (B12xGemm, gp.GemmSpec(256, 256, format="fp8_channel")),
        (B12xMoe, gp.MoeSpec(8, 256, 128, 2, format="mxfp8")),
        (B12xMoe, gp.MoeSpec(8, 256, 128, 2, format="mxfp4", activations="quantized")),
    ],
    ids=["gemm", "moe weights", "moe activations"],
)
def test_a_plan_refuses_a_format_even_if_the_limits_let_it_through(plan_class, spec):
    with pytest.raises(Refusal, match=f"no {spec.op} kernel for {spec.format}"):
        plan_class(spec, offline_runtime(gp.Target.parse("sm120")))


def test_another_op_is_refused():
    spec = mock.Mock(spec=Spec, op="softmax")
    with pytest.raises(Refusal, match="b12x has no softmax kernel"):
        check_limits(spec)
