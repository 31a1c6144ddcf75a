"""The fused kernels feed b12x, and warmup follows a layer that b12x gives up."""

import copy

import pytest

import glowplug as gp
from glowplug.backends.b12x.base import B12xPlan
from glowplug.blocks import Fusion
from glowplug.errors import FallbackWarning, TrialError
from glowplug.ops.gemm import reference
from tests.backends.b12x import layers
from tests.backends.b12x.conftest import needs_b12x
from tests.backends.triton.test_fused import KINDS, OPTIONS, fused, inputs_of, oracle
from tests.fusion.test_offline import meta_linear, sweep
from tests.support import INTERPRETING, assert_rows_close, is_quantized

pytestmark = [pytest.mark.b12x, pytest.mark.dry_run_values, needs_b12x]


@pytest.mark.skipif(not INTERPRETING, reason="values need TRITON_INTERPRET=1 and --dry-run")
@pytest.mark.parametrize("name", [name for name in layers.LINEARS if "a16" not in name])
def test_b12x_reads_the_fused_operands(record, name):
    layer, w, bias = layers.linear(name)
    for kind, tokens in zip(KINDS * 2, (1, 9, 33, 8), strict=True):
        inputs = inputs_of(kind, tokens, w.shape[1], layer.dtype)
        x = oracle(inputs, **OPTIONS[kind]).to(layer.dtype)
        expected = reference(x, w, bias, quantized=is_quantized(layer, tokens))
        for y in fused(kind, [layer, copy.deepcopy(layer)], inputs)[:2]:
            assert_rows_close(y, expected, 3e-2)


@pytest.mark.skipif(INTERPRETING, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("withdrawn", [False, True])
def test_no_token_count_compiles_after_warm_up(monkeypatch, withdrawn):
    def fail(*_):
        raise TrialError("b12x failed its check", in_use=False)

    monkeypatch.setattr("glowplug.backends.b12x.pool.build", lambda *_: ())
    with gp.offline("rtx5090"):
        layer = meta_linear("nvfp4")
        Fusion(layer)
        if withdrawn:
            monkeypatch.setattr(B12xPlan, "_warm_up", fail)
            with pytest.warns(FallbackWarning):
                gp.warm_up(layer, max_tokens=40)
        else:
            gp.warm_up(layer, max_tokens=40)
        assert layer.backend == ("triton" if withdrawn else "b12x")
        with gp.freeze():
            sweep(layer, range(1, 41))
