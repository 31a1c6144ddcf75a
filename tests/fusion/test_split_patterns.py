"""What the kinds for a split model match and what they leave, and how ranks must agree."""

import json

import pytest
import torch
import torch.distributed._functional_collectives as functional_collectives
import torch.nn.functional as F
from torch import nn

from glowplug.blocks import Fusion
from glowplug.parallel.exchange import Exchange
from tests.fusion.split_engine import (
    HIDDEN,
    SPLIT_KINDS,
    Norm,
    check_call,
    compile_on_rank,
    linear,
    split_counts,
)
from tests.parallel.support import on_ranks
from tests.support import BF16, uneven


class Function(nn.Module):
    """`function(module, x)`, with two layers that sum, two that do not and two norms at hand."""

    def __init__(self, group, function, recipe="fp8_block/quantized"):
        super().__init__()
        self.function, self.exchange = function, Exchange.of(group)
        self.a, self.b = (linear(self.exchange, HIDDEN, HIDDEN, recipe, sums=True) for _ in "ab")
        self.c, self.d = (linear(self.exchange, 32, HIDDEN, recipe) for _ in "cd")
        self.norm, self.other_norm = Norm(), nn.RMSNorm(HIDDEN, dtype=BF16).requires_grad_(False)

    def forward(self, x):
        return self.function(self, x)


def plain(m, x):
    return m.c(m.norm(x + m.a(x)))


def in_float32(m, x):
    total = (m.a(x) + x).float()
    normalized = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (normalized * (1.0 + m.norm.weight.float())).to(BF16)


def reshaped(m, x):
    total = x + m.a(x)
    rows = total.view(-1, HIDDEN)
    return m.other_norm(rows), m.norm(rows + m.b(x).flatten(0, 1))


def norm_then_residual(m, x):
    return m.c(m.other_norm(x + m.norm(m.a(x))))


def side_by_side(m, x):
    return m.c(m.norm(x + m.a(x) + m.b(x)))


def two_sums_added(m, x):
    return m.c(m.norm(m.a(x) + m.b(x)))


def sum_is_scaled(m, x):
    total = x + m.a(x)
    return m.c(m.norm(total)), m.other_norm(total + m.b(x) * 0.25)


def shared_expert(m, x):
    total = x + m.a(x)
    rows = m.norm(total)
    return m.other_norm(total + (m.a(rows) + m.b(rows)))


def sum_is_returned(m, x):
    total = x + m.a(x)
    return m.c(m.norm(total)), total


def sum_is_changed_later(m, x):
    total = m.a(x)
    y = m.c(m.norm(total))
    return y, total.mul_(2)


def sum_is_needed_early(m, x):
    total = x + m.a(x)
    return total * 2, m.c(m.norm(total))


def sum_is_changed_early(m, x):
    total = x + m.a(x)
    total[..., 0] = 3
    return m.c(m.norm(total))


def residual_is_changed(m, x):
    residual = x * 2
    total = residual + m.a(x)
    residual.zero_()
    return m.norm(total), residual


def input_of_product_is_changed(m, x):
    rows = x * 2
    total = x + m.a(rows)
    rows.zero_()
    return m.norm(total)


def rows_are_returned(m, x):
    rows = m.norm(x + m.a(x))
    return m.c(rows), rows


def rows_are_changed(m, x):
    rows = m.norm(x + m.a(x))
    first = m.c(rows)
    rows[..., 0] = 3
    return first, m.d(rows)


def residual_is_the_next_term(m, x):
    total = x + m.a(x)
    return m.c(m.norm(total)), m.other_norm(total + m.exchange.all_reduce(total * 1))


def factor_is_returned(m, x):
    total = (x + m.a(x)).float()
    factor = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (total * factor).to(BF16), factor


def factor_is_returned_beside_a_layer(m, x):
    rows, factor = factor_is_returned(m, x)
    return m.c(rows), factor


def layer_norm(m, x):
    return m.c(F.layer_norm(x + m.a(x), (HIDDEN,)))


# The count of each kind, and how the reasons of the skipped matches of those kinds start.
CASES = {
    plain: ((1, 1, 1), []),
    in_float32: ((1, 1, 1), []),
    reshaped: ((2, 2, 2), []),
    norm_then_residual: ((1, 1, 1), []),
    side_by_side: ((1, 1, 1), ["no RMS norm"]),
    two_sums_added: ((1, 1, 1), ["no RMS norm"]),
    sum_is_scaled: ((1, 0, 0), ["no RMS norm", "add_2 needs the sum for all tokens"]),
    shared_expert: ((1, 0, 0), ["no RMS norm", "no RMS norm", "add_3 needs the sum"]),
    sum_is_returned: ((1, 0, 0), ["the graph's output needs the sum for all tokens"]),
    sum_is_changed_later: ((1, 0, 0), ["mul_ needs the sum for all tokens"]),
    sum_is_needed_early: ((0, 0, 0), ["mul needs the sum before the norm has run"]),
    sum_is_changed_early: ((0, 0, 0), ["setitem needs the sum before the norm has run"]),
    residual_is_changed: ((0, 0, 0), ["zero_ comes in between, and may change residual"]),
    input_of_product_is_changed: ((1, 1, 0), ["zero_ comes in between"]),
    rows_are_returned: ((1, 1, 1), []),
    rows_are_changed: ((1, 1, 1), []),
    residual_is_the_next_term: ((2, 1, 0), ["mul_2 needs the sum", "the term comes from mul_2"]),
    factor_is_returned: ((0, 0, 0), ["output needs a value from within the norm"]),
    factor_is_returned_beside_a_layer: ((0, 0, 0), ["both add and fused_linear"]),
    layer_norm: ((0, 0, 0), ["no RMS norm"]),
}
QUICK = [
    factor_is_returned,
    reshaped,
    sum_is_returned,
    sum_is_changed_early,
    input_of_product_is_changed,
]


def check_cases(group, functions, backend):
    for function in functions:
        model = Function(group, function)
        fusion, compiled = compile_on_rank(group, model, backend)
        for shape in (2, 5), (2, 3), (1, 3):
            x = uneven(*shape, HIDDEN, dtype=BF16)
            check_call(model.exchange, compiled, model(x), [x])
        counts, starts = CASES[function]
        report = fusion.report
        reasons = [match.reason for match in report.skipped if match.kind in SPLIT_KINDS]
        found = split_counts(report.counts), len(reasons)
        assert found == (counts, len(starts)), (function.__name__, found, reasons)
        assert all(map(str.startswith, reasons, starts)), (function.__name__, reasons)
        json.dumps(report.to_dict())


@pytest.mark.slow
def test_some_cases():
    on_ranks(2, check_cases, QUICK, "eager")


@pytest.mark.full
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_all_cases(backend):
    on_ranks(2, check_cases, list(CASES), backend)


def switches(group):
    model, x = Function(group, plain), uneven(9, HIDDEN, dtype=BF16)
    outcomes = {}
    for kind in *SPLIT_KINDS, "rms_norm":
        fusion, compiled = compile_on_rank(group, model, dynamic=False, **{kind: False})
        collectives = check_call(model.exchange, compiled, model(x), [x])
        outcomes[kind] = dict(fusion.report.counts), [name for name, _ in collectives]
    assert compiled(x[:0]).shape == (0, 32)
    return outcomes


def test_each_kind_can_be_turned_off():
    outcomes, _ = on_ranks(2, switches)
    counts = {"rms_norm": 1, "silu_mul": 0}
    assert outcomes["all_reduce_norm"] == (counts, ["all_reduce"])
    counts["all_reduce_norm"] = 1
    assert outcomes["sequence_parallel"] == (counts, ["all_reduce"])
    counts["sequence_parallel"] = 1
    assert outcomes["async_tp"] == (counts, ["reduce_scatter", "all_gather"])
    assert outcomes["rms_norm"] == (counts | {"rms_norm": 0, "async_tp": 1}, ["all_to_all"] * 2)


def independent_sums(m, x):
    first, second, gathered = m.a(x), m.norm(m.b(x)), m.exchange.all_gather(x)
    # This takes only the dtype of the result before it.
    return first, second, gathered, m.a(x + gathered.new_ones(()))


def order_and_gradients(group):
    graphs = []

    def keep_graph(module, _):
        graphs.append(module.graph)
        return module

    model, x = Function(group, independent_sums), uneven(5, HIDDEN, dtype=BF16)
    _, compiled = compile_on_rank(group, model, keep_graph, dynamic=False)
    check_call(model.exchange, compiled, model(x), [x])
    first, fused, gather, last = (node for node in graphs[0].nodes if ".all_" in str(node.target))
    assert (fused.args[-1], gather.args[-1].args[0], last.args[-1]) == (first, fused, gather)

    model = Function(group, two_sums_added)
    model.norm.requires_grad_()
    fusion, compiled = compile_on_rank(group, model, "aot_eager", dynamic=False)
    check_call(model.exchange, compiled, model(x.requires_grad_()).detach(), [x])
    assert split_counts(fusion.report.counts) == (1, 1, 1)
    with pytest.raises(RuntimeError, match="split over ranks gives no gradients"):
        compiled(x).sum().backward()


def test_collectives_keep_their_order_and_give_no_gradients():
    on_ranks(2, order_and_gradients)


def own_engine(m, x):
    total = x + functional_collectives.all_reduce(m.a(x), "sum", m.group)
    return m.c(m.norm(total)), m.norm(functional_collectives.all_reduce(m.b(x), "max", m.group))


def torchs_collectives(group):
    model, x = Function(group, own_engine), uneven(3, 3, HIDDEN, dtype=BF16)
    model.a.sum_over = model.b.sum_over = None
    model.group = group
    expected = [result + 0 for result in model(x)]
    outcomes = []
    for given in None, group:
        fusion, compiled = compile_on_rank(group, model, "aot_eager", dynamic=False, group=given)
        collectives = check_call(model.exchange, compiled, expected, [x])
        outcomes.append((split_counts(fusion.report.counts), [name for name, _ in collectives]))
    return outcomes


@pytest.mark.slow
def test_functional_sums_are_fused_if_the_group_is_given():
    outcomes, _ = on_ranks(2, torchs_collectives)
    assert outcomes == [((0, 0, 0), []), ((1, 1, 1), ["all_to_all"] * 2)]


def ranks_that_differ(group):
    is_first, x = group.rank() == 0, uneven(9, HIDDEN, dtype=BF16)
    model = Function(group, plain)
    with pytest.raises(ValueError, match="same async_tp: rank 0 has True, and rank 1 has False"):
        Fusion(model, async_tp=is_first)
    with pytest.raises(TypeError, match="async_tp"):
        Fusion(model, async_tp=True if is_first else "yes")

    _, compiled = compile_on_rank(group, Function(group, plain if is_first else sum_is_returned))
    with pytest.raises(Exception, match="same collective 1 of a graph: rank 0 has 'reduce-scatter"):
        compiled(x)
    mixed = Function(group, plain, "fp8_block/quantized" if is_first else "fp8_block/a16")
    _, compiled = compile_on_rank(group, mixed, rms_norm=False, dynamic=False)
    with pytest.raises(Exception, match=r"form of input for reader 1.*sequence_parallel=False"):
        compiled(x)
    _, compiled = compile_on_rank(group, mixed, sequence_parallel=False, dynamic=False)
    check_call(mixed.exchange, compiled, mixed(x), [x])

    # A rank that compiles again on its own does not wait for the others.
    if is_first:
        torch.compiler.reset()
    check_call(mixed.exchange, compiled, mixed(x), [x])


@pytest.mark.slow
def test_ranks_that_would_not_communicate_alike_are_refused():
    on_ranks(2, ranks_that_differ, timeout=60)
