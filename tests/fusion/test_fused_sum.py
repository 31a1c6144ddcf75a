"""A residual sum behaves as in eager mode, whether or not it joins the norm's kernel."""

import torch

from glowplug.blocks import Fusion
from tests.fusion.test_patterns import Function, K, compare, norm


def test_a_write_through_an_alias_reaches_the_sum():
    def function(m, x, y):
        total = x + y
        alias = total.to(x.dtype)
        result = m.a(norm(m, alias))
        alias += 1
        return result, total

    torch.compiler.reset()
    assert [match.residual for match in compare(function).matches] == [False]


def test_the_sum_needs_no_gradient_because_the_weight_does():
    torch.compiler.reset()
    model = Function(lambda m, x, y: (m.a(norm(m, total := x + y)), total))
    model.w.requires_grad_()
    fusion, x = Fusion(model, backend="aot_eager"), torch.randn(3, K).bfloat16()
    y, total = torch.compile(model, backend=fusion)(x, x.clone())
    assert fusion.report.matches[0].residual
    assert (y.requires_grad, total.requires_grad) == (True, False)
