"""What fusion matches, what it leaves alone, and what it reports. Layers are on `torch`."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import glowplug as gp
from glowplug.blocks import Fusion
from tests.support import BF16, FP16, assert_rows_close, python, uneven, weight

K = 64


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def linear(n, k, form="fp8_block", calibrated=False, **options):
    return gp.Linear(
        weight(form, n, k, calibrated=calibrated), **{"activations": "quantized"} | options
    )


class Block(nn.Module):
    """A Llama block for one sequence. `attention` is "sdpa", or a back end of `PagedAttention`."""

    def __init__(self, attention, **options):
        super().__init__()
        dtype = options.get("dtype", BF16)
        self.first, self.second = (nn.RMSNorm(K, 1e-6, dtype=dtype) for _ in range(2))
        self.q, self.k, self.v, self.o = (linear(K, K, **options) for _ in range(4))
        self.gate, self.up = (linear(96, K, **options) for _ in range(2))
        self.down, self.paged = linear(K, 96, **options), None
        if attention != "sdpa":
            self.paged = gp.PagedAttention(1, 1, K, dtype=dtype, backend=attention)
        for norm in self.first, self.second:
            nn.init.uniform_(norm.requires_grad_(False).weight, 0.5, 1.5)

    def attend(self, q, k, v):
        if self.paged is None:
            return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
        slots = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)
        caches = [q.new_zeros(1, 64, 1, K) for _ in "kv"]
        self.paged.write(k[:, None], v[:, None], *caches, slots)
        starts = F.pad(slots[-1:] + 1, (1, 0))
        return self.paged(
            q[:, None], *caches, slots[None, :1], slots[-1:] + 1, starts, max_query_len=64
        )[:, 0]

    def forward(self, x):
        normed = self.first(x)
        x = x + self.o(self.attend(self.q(normed), self.k(normed), self.v(normed)))
        normed = self.second(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Function(nn.Module):
    """`function(module, x, y)`, with two layers and a norm's weight at hand."""

    def __init__(self, function, **options):
        super().__init__()
        self.function, self.a, self.b = function, linear(32, K, **options), linear(32, K, **options)
        self.w = nn.Parameter(torch.rand(K, dtype=self.a.dtype) + 0.5, requires_grad=False)

    def forward(self, x, y):
        return self.function(self, x, y)


def compare(function, shapes=((2, 3),), dynamic=None, backend="eager", **options):
    """Return the report, once the fused results have proved equal to eager's."""
    model = Function(function, **options)
    fusion = Fusion(model, backend=backend)
    compiled = torch.compile(model, backend=fusion, fullgraph=True, dynamic=dynamic)
    for shape in shapes:
        # Small enough for epsilon to matter.
        x, y = (uneven(*shape, K).mul(0.01).to(model.a.dtype) for _ in "xy")
        found, expected = compiled(x.clone(), y.clone()), model(x, y)
        for one, other in zip(
            *map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True
        ):
            assert (one.dtype, one.stride()) == (other.dtype, other.stride())
            assert_rows_close(one, other.float())
    return fusion.report


def norm(m, x):
    return F.rms_norm(x, (K,), m.w, 1e-4)


def scaled(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-4)


NORMS = {
    "functional": norm,
    "defaults": lambda m, x: F.rms_norm(x, [K]),
    "keywords": lambda m, x: torch.rms_norm(input=x, normalized_shape=[K], eps=1e-3) * m.w,
    "llama": lambda m, x: m.w * scaled(x.to(torch.float32)).to(x.dtype),
    "gpt-oss": lambda m, x: (m.w * scaled(x.float())).to(x.dtype),
    "gemma": lambda m, x: (scaled(x.float()) * (1.0 + m.w.float())).type_as(x),
    "wide weight": lambda m, x: (scaled(x.float()) * m.w.float().exp()).type_as(x),
    "divided": lambda m, x: (x / (1e-4 + x.float().square().mean([2], True)).sqrt()).type_as(x),
    "power": lambda m, x: (x * ((x.float() * x).mean(dim=-1, keepdim=True) + 1).pow(-0.5)).to(x),
    "reshaped": lambda m, x: F.dropout(norm(m, x), training=False).flatten(0, 1).contiguous(),
}
GATES = {
    "functional": lambda x, y: F.silu(x) * y,
    "swapped": lambda x, y: torch.mul(y, nn.functional.silu(x, inplace=False)),
    "float32": lambda x, y: (F.silu(x.float()) * y.float()).to(x.dtype),
    "sigmoid": lambda x, y: (x.float() * x.float().sigmoid()).type_as(x).mul(y),
}


@pytest.mark.parametrize("name", NORMS)
def test_spellings_of_the_norm(name):
    def function(m, x, y):
        normed = NORMS[name](m, x)
        return m.a(normed), m.b(normed)

    (match,) = compare(function, dtype=FP16 if name == "defaults" else BF16).matches
    assert (match.kind, match.layers) == ("rms_norm", ("a", "b"))


@pytest.mark.parametrize("name", GATES)
def test_spellings_of_the_gate(name):
    report = compare(lambda m, x, y: m.a(GATES[name](x, y)))
    assert report.counts == {"rms_norm": 0, "silu_mul": 1}
    assert report.triton_counts == {"rms_norm": 0, "silu_mul": 0}
    assert json.loads(json.dumps(report.to_dict()))["matches"][0]["backends"] == ["torch"]


def by_statistic(statistic):
    return lambda m, x, y: (x * (statistic(x.float(), y.float()) + 1e-4).rsqrt()).type_as(x)


LOOKALIKES = {
    "another tensor's rms": by_statistic(lambda x, y: y.pow(2).mean(-1, keepdim=True)),
    "another dimension": by_statistic(lambda x, y: x.pow(2).mean(1, keepdim=True)),
    "another power": by_statistic(lambda x, y: x.pow(4).mean(-1, keepdim=True)),
    "16-bit squares": lambda m, x, y: scaled(x),
    "two dimensions": lambda m, x, y: F.rms_norm(x, (3, K)),
    "a weight per token": lambda m, x, y: F.rms_norm(x, (K,)) * y,
    "two weights": lambda m, x, y: norm(m, x) * m.w,
    "per head": lambda m, x, y: F.rms_norm(x.view(2, 3, 2, 32), (32,)).view(2, 3, K),
    "through float16": lambda m, x, y: norm(m, x).half().bfloat16(),
    "in place after": lambda m, x, y: norm(m, x).mul_(2),
    "in-place silu": lambda m, x, y: F.silu(x, inplace=True) * y,
    "broadcast": lambda m, x, y: F.silu(x) * y[:1],
    "gelu": lambda m, x, y: F.gelu(x) * y,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_not_matched(name):
    report = compare(lambda m, x, y: m.a(LOOKALIKES[name](m, x, y)))
    assert (report.matches, report.skipped) == ((), ())


def between(effect):
    def function(m, x, y):
        normed = norm(m, x)
        effect(x, y)
        return m.a(normed)

    return function


def shared(m, x, y):
    normed = norm(m, x)
    return m.a(normed), normed


UNSAFE = {
    "method": (between(lambda x, y: x.add_(y)), "comes in between"),
    "view": (between(lambda x, y: F.relu(x[0], True)), "comes in between"),
    "out": (between(lambda x, y: torch.neg(y, out=x)), "comes in between"),
    "item": (between(lambda x, y: x.__setitem__(0, 1)), "comes in between"),
    "returned": (shared, "the graph's output needs the result too"),
    "float32": (lambda m, x, y: m.a(scaled(x.float() + y).to(BF16)), "input is torch.float32"),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_a_match_that_could_change_a_result_or_save_nothing_is_skipped(name):
    function, reason = UNSAFE[name]
    report = compare(function)
    assert not report.matches
    assert reason in report.skipped[0].reason


def test_a_layer_that_never_quantizes_is_left_to_the_compiler():
    report = compare(lambda m, x, y: m.a(norm(m, x)), activations="a16")
    assert "never quantizes its activations: a16 was asked for" in report.skipped[0].reason


def with_sum(add, before=lambda total: 0):
    def function(m, x, y):
        total = add(x, y)
        early = before(total)
        return m.a(norm(m, total)), total.mul_(2) + early

    return function


SUMS = {
    "plain": (with_sum(lambda x, y: x + y), True),
    "alpha": (with_sum(lambda x, y: torch.add(x, y, alpha=2)), False),
    "broadcast": (with_sum(lambda x, y: x + y[0]), False),
    "transposed": (with_sum(lambda x, y: x.transpose(0, 1) + y.transpose(0, 1)), False),
    "used early": (with_sum(lambda x, y: x + y, torch.neg), False),
    "term changed": (with_sum(lambda x, y: (x + y, y.zero_())[0]), False),
}


@pytest.mark.parametrize("name", SUMS)
def test_the_residual_sum_joins_the_norm_only_where_that_is_safe(name):
    function, joins = SUMS[name]
    assert [match.residual for match in compare(function).matches] == [joins]


def test_one_graph_serves_all_token_counts_and_a_recompile_counts_once():
    def function(m, x, y):
        total = x + y
        normed = m.w * scaled(total.float()).to(x.dtype)
        return m.a(normed).view(normed.size(0), -1), total

    report = compare(function, ((2, 3), (4, 5), (7, 9), (1, 1)), True, "aot_eager")
    assert (report.counts["rms_norm"], report.graphs, report.matches[0].residual) == (1, 2, True)


def test_a_symbolic_epsilon_is_guarded():
    def function(m, x, y):
        return m.a(x.mul((x.float().pow(2).mean(-1, True) + m.eps).rsqrt()).type_as(x))

    model, x = Function(function), uneven(3, K, dtype=BF16)
    fusion = Fusion(model, backend="aot_eager")
    compiled = torch.compile(model, backend=fusion, dynamic=True)
    for model.eps in 1e-6, 4.0:
        assert_rows_close(compiled(x, x), model(x, x).float())
    assert fusion.report.counts["rms_norm"] == 1


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.full)])
@pytest.mark.parametrize("x_needs_gradient", [True, pytest.param(False, marks=pytest.mark.full)])
def test_gradients_are_those_of_the_unfused_model(backend, x_needs_gradient):
    def function(m, x, y):
        normalized = norm(m, total := x + y)
        return m.a(normalized), m.b(normalized), total

    model, x = Function(function), uneven(3, K, dtype=BF16).requires_grad_(x_needs_gradient)
    leaves = [model.w.requires_grad_(), *([x] if x_needs_gradient else [])]
    fusion = Fusion(model, backend=backend)
    gradients = []
    for call in torch.compile(model, backend=fusion), model:
        a, b, total = call(x, x.detach())
        loss = a[:, ::2].sum() - b[:, ::3].sum() + total.sum()
        gradients.append(torch.autograd.grad(loss, leaves))
    assert fusion.report.counts["rms_norm"] == 1
    for fused, unfused in zip(*gradients, strict=True):
        assert (fused - unfused).float().norm() < 0.02 * unfused.float().norm()


def test_the_op_keeps_torchs_rules():
    from glowplug.fusion.op import fused_key, fused_linear

    layer, x = linear(32, K), uneven(2, 3, K, dtype=BF16)
    options = {"weight_offset": 0.0, "eps": 1e-6, "rounds_twice": False}
    key = fused_key("rms_norm", ["x", "residual"], options, [layer.op_key])
    arguments = [x.transpose(0, 1), x.transpose(0, 1) * 2], list(layer.buffers()), key
    torch.library.opcheck(fused_linear, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "llama"}, TypeError, "must be a torch.nn.Module"),
        ({"model": nn.Linear(2, 2)}, ValueError, "has no glowplug.Linear"),
        ({"rms_norm": "yes"}, TypeError, "rms_norm"),
        ({"backend": "indutcor"}, ValueError, "indutcor"),
        ({"backend": None}, TypeError, "name or a callable"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Fusion(**{"model": linear(32, K)} | arguments)


def test_a_model_that_is_set_up_can_be_copied_and_keeps_its_state_dict():
    model = Block("sdpa")
    names = list(model.state_dict())
    Fusion(model)
    assert list(copy.deepcopy(model).state_dict()) == names


# Per layer. Gemma's gate is GELU, and a router needs the norm before the experts.
FAMILIES = {"llama": (2, 1), "qwen3": (2, 1), "phi3": (2, 1), "gemma2": (2, 0), "gpt_oss": (1, 0)}


@pytest.mark.parametrize(
    ("family", "regional"),
    [
        pytest.param(
            family, regional, marks=() if regional and family == "llama" else pytest.mark.full
        )
        for family in FAMILIES
        for regional in (False, True)
    ],
)
def test_transformers_models(family, regional):
    from tests.hf.support import tiny

    model = gp.hf.convert(tiny(family).to(BF16), quantize="fp8_block", activations="quantized")
    prompts = [torch.randint(2, 96, (1, count)) for count in ((5,) if regional else (5, 9, 1))]
    expected = [model(ids).logits.float() for ids in prompts]
    fusion = Fusion(model, backend="eager")
    compiled = (gp.blocks.regionally_compile if regional else torch.compile)(model, backend=fusion)
    for ids, logits in zip(prompts, expected, strict=True):
        assert_rows_close(compiled(ids).logits, logits)
    # One graph serves both blocks.
    counts = [count * (1 if regional else 2) for count in FAMILIES[family]]
    assert [fusion.report.counts[kind] for kind in ("rms_norm", "silu_mul")] == counts
    if family == "llama":
        around_attention = [fusion.report.counts[kind] for kind in ("norm_rope", "attention_quant")]
        assert around_attention == [1 if regional else 2] * 2


CACHED = """
import torch
from torch._dynamo.utils import counters
from tests.fusion.test_patterns import Block, Fusion, K, assert_rows_close

torch.manual_seed(0)
model, x = Block("sdpa"), torch.randn(5, K).bfloat16()
for on in True, False:
    fusion = Fusion(model, silu_mul=on)
    assert_rows_close(torch.compile(model, backend=fusion)(x), model(x).float(), 0.1)
    print(*fusion.report.counts.values(), counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.full
def test_the_report_is_the_same_in_a_process_that_hits_inductors_caches(tmp_path):
    runs = [python("-c", CACHED, TORCHINDUCTOR_CACHE_DIR=tmp_path).stdout for _ in range(2)]
    assert runs == ["2 1 0\n2 0 0\n", "2 1 1\n2 0 2\n"]


def test_the_report_is_the_same_when_inductors_cache_hits(tmp_path, monkeypatch):
    """Everything is fused here, so Inductor has no C++ to build."""
    from torch._dynamo.utils import counters

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model = Function(lambda m, x, y: m.a(norm(m, x + y)))
    x, hits = uneven(3, K, dtype=BF16), []
    for partition in False, True, True:
        torch.compiler.reset()
        fusion, before = Fusion(model), counters["inductor"]["fxgraph_cache_hit"]
        compiled = torch.compile(model, backend=fusion, options={"graph_partition": partition})
        assert_rows_close(compiled(x, x), model(x, x).float())
        assert fusion.report.counts == {"rms_norm": 1, "silu_mul": 0}
        hits.append(counters["inductor"]["fxgraph_cache_hit"] - before)
    assert hits == [0, 0, 1]
