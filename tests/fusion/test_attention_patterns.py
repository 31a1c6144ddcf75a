"""What `norm_rope` and `attention_quant` match, and what they leave. Layers are on `torch`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import glowplug as gp
from glowplug.blocks import Fusion
from tests.fusion.engine import (
    HEAD_DIM,
    NORMS,
    ROPES,
    WIDTH,
    Attention,
    by_halves,
    by_rotate_half,
    make_inputs,
    rotate_half,
)
from tests.fusion.support import outside_backend
from tests.support import BF16, assert_rows_close

full = pytest.mark.full


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def cases(table, *quick):
    return [pytest.param(name, marks=() if name in quick else full) for name in table]


def compare(model, table_width=HEAD_DIM, counts=(3,), dynamic=None, backend="eager", **switches):
    """Return the report, once the results and the caches have proved equal to eager's."""
    fusion = Fusion(model, backend=backend, **switches)
    compiled = torch.compile(model, backend=fusion, fullgraph=True, dynamic=dynamic)
    for tokens in counts:
        inputs = make_inputs(model, tokens, table_width)
        twin = inputs.copy_to("cpu")
        found, expected = compiled(*inputs), model(*twin)
        torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), atol=0, rtol=0)
        torch.testing.assert_close(inputs, twin, atol=0, rtol=0)
    return fusion.report


def of_kind(matches, kind):
    return [match for match in matches if match.kind == kind]


@pytest.mark.parametrize(("rope", "norm"), list(zip(ROPES, NORMS, strict=True)))
def test_spellings(rope, norm):
    function, table_width, _ = ROPES[rope]
    report = compare(Attention(function, norm), table_width)
    assert report.counts == {"rms_norm": 0, "silu_mul": 0, "norm_rope": 1, "attention_quant": 1}
    assert (report.triton_counts["norm_rope"], report.triton_counts["attention_quant"]) == (0, 0)
    rope_match, merge_match = report.matches
    assert rope_match.head_norms == (() if norm == "none" else ("q", "k"))
    assert (rope_match.layers, merge_match.layers) == (("attention",), ("attention", "output"))


def test_the_switches_and_the_released_form_of_the_counts():
    report = compare(Attention(), norm_rope=False, attention_quant=False)
    assert (report.counts, report.skipped) == ({"rms_norm": 0, "silu_mul": 0}, ())
    assert report.counts["norm_rope"] == report.counts["attention_quant"] == 0
    with pytest.raises(KeyError):
        report.counts["rope"]


def each(function):
    return lambda m, q, k, cos, sin: (function(q, cos, sin), function(k, cos, sin))


def swapped_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-first, second), -1) * sin[:, None]


def interleaved(x, cos, sin):
    partners = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos[:, None] + partners * sin[:, None]


def wrong_sign(x, cos, sin):
    first, second = x.chunk(2, -1)
    cos, sin = cos[:, None, :16], sin[:, None, :16]
    return torch.cat([first * cos - second * sin, second * cos - first * sin], -1)


def mixed_tables(x, cos, sin):
    first, second = x.chunk(2, -1)
    cos, sin = cos[:, None, :16], sin[:, None, :16]
    return torch.cat([first * cos - second * sin, second * sin + first * cos], -1)


def angles_by_head(x, cos, sin):
    cos = cos[:, None] * torch.arange(x.shape[1], dtype=x.dtype)[:, None]
    return x * cos + rotate_half(x) * sin[:, None]


def rest_from_elsewhere(x, cos, sin):
    return torch.cat([by_rotate_half(x[..., :16], cos[:, :16], sin[:, :16]), x[..., :16]], -1)


def table_changed(m, q, k, cos, sin):
    q = by_rotate_half(q, cos, sin)
    cos.neg_()
    return q, by_rotate_half(k, cos, sin)


def gathered_twice(m, q, k, cos, sin):
    rows = torch.arange(q.shape[0])
    q_cos, q_sin = cos[rows], sin[rows]
    cos.neg_()
    k_cos, k_sin = cos[rows], sin[rows]
    return by_rotate_half(q, q_cos, q_sin), by_rotate_half(k, k_cos, k_sin)


def k_needed(m, q, k, cos, sin):
    m.kept = k = by_rotate_half(k, cos, sin)
    return by_rotate_half(q, cos, sin), k


def rows_of_two_heads(x, cos, sin):
    wide = x.reshape(x.shape[0], -1, 2 * HEAD_DIM)
    return by_rotate_half(wide, cos.repeat(1, 2), sin.repeat(1, 2)).view(x.shape)


UNKNOWN = "no known form of RoPE"
NEAR_MISSES = {
    "swapped halves": (each(swapped_halves), UNKNOWN),
    "interleaved": (each(interleaved), UNKNOWN),
    "wrong sign": (each(wrong_sign), UNKNOWN),
    "mixed tables": (each(mixed_tables), UNKNOWN),
    "another tensor": (
        each(lambda x, c, s: x * c[:, None] + rotate_half(x + 1) * s[:, None]),
        UNKNOWN,
    ),
    "rest from elsewhere": (each(rest_from_elsewhere), UNKNOWN),
    "q is not rotated": (lambda m, q, k, c, s: (q * 2, by_rotate_half(k, c, s)), "q comes from"),
    "angles by head": (each(angles_by_head), "angles of their own"),
    "two heads": (each(rows_of_two_heads), "are not the layer's heads"),
    "float32": (
        each(lambda x, cos, sin: by_rotate_half(x, cos.float(), sin.float()).to(x.dtype)),
        "computes in torch.float32",
    ),
    "other angles": (
        lambda m, q, k, cos, sin: (by_rotate_half(q, cos, sin), by_rotate_half(k, sin, cos)),
        "the same angles",
    ),
    "table changed": (table_changed, "neg_ comes in between"),
    "gathered twice": (gathered_twice, "neg_ comes in between"),
    "k needed": (k_needed, "the graph's output needs the result too"),
}


@pytest.mark.parametrize(
    "name", cases(NEAR_MISSES, "swapped halves", "angles by head", "other angles", "gathered twice")
)
def test_near_misses_of_rope_are_skipped(name):
    rotate, reason = NEAR_MISSES[name]
    report = compare(Attention(rotate=rotate))
    (skipped,) = report.skipped
    assert (skipped.kind, report.counts["norm_rope"]) == ("norm_rope", 0)
    assert reason in skipped.reason


def norm_needed(m, q, k, cos, sin):
    q, k = m.norm(q, m.q_weight), m.norm(k, m.k_weight)
    m.kept = q
    return by_rotate_half(q, cos, sin), by_rotate_half(k, cos, sin)


def norm_of_all_heads(x, cos, sin):
    return by_rotate_half(F.rms_norm(x.flatten(1), (x[0].numel(),)).view(x.shape), cos, sin)


NORMS_LEFT = {
    "needed": (norm_needed, ("k",)),
    "of all heads": (each(norm_of_all_heads), ()),
    "no weight": (each(lambda x, c, s: by_rotate_half(F.rms_norm(x, (HEAD_DIM,)), c, s)), ()),
}


@pytest.mark.parametrize("name", cases(NORMS_LEFT, "needed"))
def test_a_norm_that_cannot_join_stays_before_the_kernel(name):
    rotate, head_norms = NORMS_LEFT[name]
    (match,) = of_kind(compare(Attention(norm="qwen3", rotate=rotate)).matches, "norm_rope")
    assert match.head_norms == head_norms


class LateQuery(Attention):
    """It rotates q after the write, and with `is_ready` false it computes q only then."""

    is_ready = True

    def forward(self, qkv, cos, sin, k_cache, v_cache, slots, *batch):
        q, k, v = qkv.unflatten(1, (-1, HEAD_DIM)).split([4, 2, 2], 1)
        self.attention.write(by_halves(k, cos, sin), v, k_cache, v_cache, slots)
        q = by_halves(q if self.is_ready else q * 2, cos, sin)
        return self.attention(q, k_cache, v_cache, *batch)


@pytest.mark.parametrize("is_ready", [True, pytest.param(False, marks=full)])
def test_q_may_be_rotated_after_the_write(is_ready):
    model = LateQuery()
    model.is_ready = is_ready
    report = compare(model, HEAD_DIM // 2)
    assert report.counts["norm_rope"] == is_ready
    reasons = [] if is_ready else ["q is not ready when the cache is written"]
    assert [match.reason for match in report.skipped] == reasons


class KeysFromTheCache(Attention):
    """The kernel would read slots that its other programs write."""

    def forward(self, qkv, cos, sin, k_cache, v_cache, slots, *batch):
        q, _, v = qkv.unflatten(1, (-1, HEAD_DIM)).split([4, 2, 2], 1)
        q, k = by_halves(q, cos, sin), by_halves(k_cache[1, 12:15], cos, sin)
        self.attention.write(k, v, k_cache, v_cache, slots)
        return self.attention(q, k_cache, v_cache, *batch)


def test_an_input_that_lies_in_the_cache_is_skipped():
    (skipped,) = compare(KeysFromTheCache(), HEAD_DIM // 2).skipped
    assert "shares memory with the cache" in skipped.reason


def changed_before_the_layer(m, attended):
    rows = attended.flatten(1)
    m.q_weight.mul_(1)
    return m.output(rows)


NOT_MERGED = {
    "returned": ({"project": lambda m, x: (m.output(x.flatten(1)), x)}, "output needs the result"),
    "two layers": (
        {"project": lambda m, x: m.output(x.flatten(1)) + m.output(x.view(-1, WIDTH))},
        "needs the result too",
    ),
    "in between": ({"project": changed_before_the_layer}, "mul_ comes in between"),
    "by head": ({"project": lambda m, x: m.output(x), "output": {"k": HEAD_DIM}}, "rows of 32"),
    "16 bits": ({"output": {"activations": "a16"}}, "never quantizes its activations"),
}


@pytest.mark.parametrize("name", cases(NOT_MERGED, "returned", "by head"))
def test_near_misses_of_the_merge_are_skipped(name):
    options, reason = NOT_MERGED[name]
    report = compare(Attention(**options), norm_rope=False)
    (skipped,) = report.skipped
    assert (skipped.kind, report.matches) == ("attention_quant", ())
    assert reason in skipped.reason


def test_heads_in_another_order_are_not_matched():
    model = Attention(project=lambda m, x: m.output(x.transpose(1, 2).flatten(1)))
    report = compare(model, norm_rope=False)
    assert (report.matches, report.skipped) == ((), ())


def test_attention_on_a_back_end_from_outside_is_skipped():
    with outside_backend():
        report = compare(Attention(output={"backend": "torch"}))
    rope, merge = report.skipped
    assert "writes the cache in its own way" in rope.reason
    assert "merges its own splits" in merge.reason


@full
@pytest.mark.parametrize("rope", ROPES)
def test_one_graph_serves_all_token_counts(rope):
    function, table_width, _ = ROPES[rope]
    report = compare(Attention(function, "qwen3"), table_width, (3, 5, 9), True, "aot_eager")
    assert (report.counts["norm_rope"], report.counts["attention_quant"]) == (1, 1)
    assert report.graphs == 1


@full
def test_inductor_adds_no_kernel_and_no_copy_of_a_cache(tmp_path, monkeypatch):
    from torch._inductor import metrics

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    metrics.reset()
    report = compare(Attention(norm="qwen3"), counts=(3, 5, 1), backend="inductor")
    assert (report.counts["norm_rope"], report.counts["attention_quant"]) == (1, 1)
    assert metrics.generated_kernel_count == 0


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=full)])
def test_a_backward_pass_still_raises(backend):
    model = Attention(norm="qwen3").requires_grad_()
    fusion = Fusion(model, backend=backend)
    y = torch.compile(model, backend=fusion, fullgraph=True)(*make_inputs(model, 3))
    assert (fusion.report.counts["norm_rope"], fusion.report.counts["attention_quant"]) == (1, 1)
    with pytest.raises(RuntimeError, match="for inference"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"norm_rope": "yes"}, TypeError, "norm_rope"),
        ({"attention_quant": None}, TypeError, "attention_quant"),
        ({"rotary_dim": 0.5}, TypeError, "rotary_dim"),
        ({"rotary_dim": 7}, ValueError, "must be even"),
        ({"rotary_dim": 34}, ValueError, r"got 34 for heads of \[32\]"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = Attention()
    with pytest.raises(error, match=message):
        Fusion(model, **arguments)
    assert not any("b12x_warmup_provider" in vars(module) for module in model.modules())


def test_a_model_that_is_set_up_can_be_copied():
    model = Attention()
    Fusion(model, rotary_dim=16)
    assert copy.deepcopy(model).attention.b12x_warmup_provider.rotary_dims == (16, 32)


# The changes to each family's config, and the norms that join RoPE.
FAMILIES = {
    "llama": ({}, ()),
    "qwen3": ({"use_sliding_window": False}, ("q", "k")),
    "gemma3_text": ({"head_dim": 16}, ("q", "k")),
    "phi3": ({"partial_rotary_factor": 0.75}, ()),
    "gpt_oss": ({}, ()),
}


def converted(family, device="cpu", **options):
    from tests.hf.support import tiny

    model = tiny(family, **FAMILIES[family][0]).to(device, BF16)
    return gp.hf.convert(model, quantize="fp8_block", activations="quantized", **options)


@pytest.mark.parametrize("family", cases(FAMILIES, "qwen3"))
def test_transformers_blocks(family):
    model = converted(family)
    # Both rows share one table of angles.
    ids = torch.randint(2, 96, (2, 5))
    expected = model(ids).logits.float()
    fusion = Fusion(model, backend="eager")
    gp.blocks.regionally_compile(model, backend=fusion)
    assert_rows_close(model(ids).logits, expected)
    # Blocks with different windows have a graph each.
    report = fusion.report
    assert report.counts["norm_rope"] == report.counts["attention_quant"] == report.graphs
    assert {match.head_norms for match in of_kind(report.matches, "norm_rope")} == {
        FAMILIES[family][1]
    }


@full
@pytest.mark.parametrize("family", FAMILIES)
def test_generating_from_a_batch_with_padding(family):
    from tests.hf.support import padded

    model, batch = converted(family), padded(5, 3)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**batch, **options)
    fusion = Fusion(model, backend="aot_eager")
    gp.blocks.regionally_compile(model, backend=fusion)
    found = model.generate(**batch, **options)
    assert_rows_close(torch.cat(found.logits), torch.cat(expected.logits).float())
    report = fusion.report
    assert report.counts["norm_rope"] == report.counts["attention_quant"] > 0
    assert not of_kind(report.skipped, "norm_rope")
    reasons = {match.reason for match in of_kind(report.skipped, "attention_quant")}
    assert reasons == {"its result is copied into a batch with padding first"}
