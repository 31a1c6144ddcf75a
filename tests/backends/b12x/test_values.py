"""What the adapters hand to b12x, fed to b12x's own references, gives our reference's result.

Our Triton kernels run in the interpreter, and b12x's host code runs in full.
"""

import copy
import gc
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

import glowplug as gp
from glowplug.errors import FallbackWarning
from glowplug.ops import attention, gemm, moe
from tests.backends.b12x import layers, references
from tests.support import FORMATS, Batch, assert_rows_close, is_quantized, routing, uneven
from tests.weights.support import Checkpoint, Model, addresses, check_reload_rows, export

pytestmark = [pytest.mark.dry_run_values, pytest.mark.usefixtures("record")]
SMALL = {"max_tokens": 9, "max_seqs": 2, "max_seq_len": 2000}


def check_linear(layer, w, bias, tokens):
    x = uneven(tokens, w.shape[1], dtype=layer.dtype)
    assert_rows_close(layer(x), gemm.reference(x, w, bias, quantized=is_quantized(layer, tokens)))


def expected_of(layer, weights, x, ids, scores):
    options = {name: getattr(layer.spec, name) for name in ("act_fn", "swiglu_limit")}
    options |= {"expert_map": getattr(layer, "expert_map", None)}
    return moe.reference(x, *weights, ids, scores, quantized=is_quantized(layer, len(x)), **options)


def check_moe(layer, weights, tokens, dtype=torch.int32):
    x = uneven(tokens, layers.HIDDEN, dtype=layer.dtype)
    ids, scores = routing(tokens, layers.EXPERTS, layers.TOP_K, dtype)
    ids[0, -1] = 2**32 + 1 if dtype == torch.int64 else layers.EXPERTS
    y, (gate, up, down) = layer(x, ids, scores), weights
    # b12x's quantizers break ties their own way, and quantize the activation before rounding it.
    tolerance = 0.15 if is_quantized(layer, tokens) else 1e-2
    assert_rows_close(y, expected_of(layer, weights, x, ids, scores), tolerance)
    if gate is not None:
        swapped = expected_of(layer, (up, gate, down), x, ids, scores)
        assert (y - swapped).norm() > 0.4 * swapped.norm()
    return x, ids, scores


def check_attention(layer, sequences, longest, change=lambda inputs: inputs, **options):
    batch = Batch.make(layer.spec, sequences, **options)
    expected = batch.expected(layer)
    assert_rows_close(layer(*change(batch.on("cpu")), max_query_len=longest), expected)


@pytest.mark.parametrize("name", layers.LINEARS)
def test_gemm(name):
    layer, w, bias = layers.linear(name)
    for tokens in 1, 8, 9, 127, 130:
        check_linear(layer, w, bias, tokens)
    assert [is_quantized(layer, tokens) for tokens in (8, 9)] == {
        "nvfp4": [False, True],
        "mxfp8": [False, True],
        "nvfp4-a16": [False, False],
    }.get(name, [True, True])


@pytest.mark.parametrize("name", layers.MOES)
def test_moe(name):
    layer, weights = layers.moe(name)
    for tokens, dtype in (1, torch.int32), (5, torch.int64), (33, torch.int64):
        check_moe(layer, weights, tokens, dtype)


@pytest.mark.parametrize("longest", [1, 40])
@pytest.mark.parametrize("name", layers.ATTENTIONS)
def test_attention(name, longest):
    layer = layers.attention(**layers.ATTENTIONS[name])
    gp.warm_up(layer, max_tokens=128, max_seqs=8, max_seq_len=2000)
    new = longest
    check_attention(layer, [(1, 1), (1, 15), (new, 64), (new, 65), (1, 700)], longest)
    check_attention(layer, [(1, 5), (1, 0), (0, 0), (new, 9), (0, 7)], longest, padding=3, width=17)

    def interleave(inputs):
        q, k, v, *tables = inputs
        unaligned = torch.cat([q[..., :1], q], -1)[..., 1:]
        spread = [table.repeat_interleave(2, -1)[..., ::2] for table in tables]
        return unaligned, *torch.stack([k, k, v], 1).unbind(1)[1:], *spread

    check_attention(layer, [(new, 130), (1, 64), (1, 3)], longest, interleave)


def test_a_batch_of_many_sequences_is_extended_in_groups():
    layer = layers.attention()
    gp.warm_up(layer, max_tokens=1, max_seqs=1, max_seq_len=2000)
    check_attention(layer, [(seq % 3, 4 + seq) for seq in range(70)], 2, width=32)


def test_only_unused_slots_that_are_not_finite_change():
    layer = layers.attention()
    gp.warm_up(layer, **SMALL)
    batch = Batch.make(layer.spec, [(1, 10), (1, 20)])
    # The shorter sequence is a prefix of the longer.
    page = batch.page_table[0, 0] = batch.page_table[1, 0]
    batch.v_cache[page, 30], batch.v_cache[page, 31] = 7, torch.inf
    expected = batch.v_cache.clone()
    expected[page] = expected[page].nan_to_num(0, 0, 0)
    assert_rows_close(layer(*batch.on("cpu"), 1), attention.reference(*batch.on("cpu")))
    assert torch.equal(batch.v_cache.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("name", layers.LINEARS)
def test_reloading_a_linear_moves_no_address(name):
    (layer, *first), (other, *second) = layers.linear(name), layers.linear(name, "triton")
    original, places = copy.deepcopy(layer.state_dict()), [b.data_ptr() for b in layer.buffers()]
    for state, facts in (other.state_dict(), second), (original, first):
        check_linear(layer, *layer.unpack().values(), layer.bias, 9)
        layer.load_state_dict(state)
        for tokens in 1, 9:
            check_linear(layer, *facts, tokens)
    assert places == [buffer.data_ptr() for buffer in layer.buffers()]


@pytest.mark.parametrize("name", layers.MOES)
def test_reloading_experts_reaches_all_that_b12x_was_given(name, monkeypatch):
    from b12x.moe import fused_moe

    given, run = [], fused_moe.run
    monkeypatch.setattr(
        fused_moe, "run", lambda binding: given.append(binding) or run(binding=binding)
    )
    (layer, first), (other, second) = layers.moe(name), layers.moe(name, "triton")
    inputs = check_moe(layer, first, 5)
    layer.load_state_dict(other.state_dict())
    # As a graph would: the old call again, with its old addresses.
    old = given[0]
    run(binding=old)
    assert_rows_close(old.output, expected_of(layer, second, *inputs), 0.15)
    for key, tensor in other.state_dict().items():
        assert torch.equal(
            layer.state_dict()[key].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)
        )


def test_unequal_global_scales_are_never_loaded_into_b12x():
    layer, w, bias = layers.linear("nvfp4", "auto")
    mixed = replace(w, global_scale=w.global_scale * (1 + torch.arange(200) // 100))
    source = gp.Linear(mixed, bias)
    assert (layer.backend, source.backend) == ("b12x", "triton")
    with pytest.raises(RuntimeError, match=r"left unchanged.*global scales differ.*assign=True"):
        layer.load_state_dict(source.state_dict())
    check_linear(layer, w, bias, 9)
    layer.load_state_dict(source.state_dict(), assign=True)
    assert layer.backend == "triton"
    check_linear(layer, mixed, bias, 9)


def test_a_deleted_layer_and_the_stand_ins_of_its_check_are_freed():
    references.moe_weights.clear()
    layer, weights = layers.moe("nvfp4")
    gp.warm_up(layer, max_tokens=1)
    check_moe(layer, weights, 1)
    held = [*references.moe_weights, weakref.ref(layer.first_values)]
    del layer
    gc.collect()
    assert [reference() for reference in held] == [None] * 3


def test_layers_compile_to_one_op():
    layer, w, bias = layers.linear("nvfp4")
    x = uneven(9, w.shape[1], dtype=layer.dtype)
    y = torch.ops.glowplug.linear(x, list(layer.buffers()), layer._key)
    assert_rows_close(y, gemm.reference(x, w, bias, quantized=True))


def test_warmup_passes_sound_kernels_and_changes_nothing(recwarn):
    model = torch.nn.ModuleList([layers.linear(name, "auto")[0] for name in layers.LINEARS])
    model.extend([*(layers.moe(name, "auto")[0] for name in layers.MOES), layers.attention("auto")])
    before = [buffer.flatten().view(torch.uint8).clone() for buffer in model.buffers()]
    random_state = torch.get_rng_state()
    gp.warm_up(model, **SMALL)
    assert {layer.backend for layer in model} == {"b12x"}
    assert not [warning for warning in recwarn if warning.category is FallbackWarning]
    assert torch.equal(random_state, torch.get_rng_state())
    after = [buffer.flatten().view(torch.uint8) for buffer in model.buffers()]
    assert all(map(torch.equal, before, after))


@pytest.fixture
def spoil(monkeypatch):
    """Make one of b12x's functions go wrong, from calls of `tokens` tokens on."""

    def inject(op, fault, tokens=1):
        from b12x.attention import paged
        from b12x.gemm import blockscaled
        from b12x.moe import fused_moe

        owner, name = {"gemm": (blockscaled, "mm_nvfp4"), "moe": (fused_moe, "run")}.get(
            op, (paged, "run")
        )
        real = getattr(owner, name)

        def faulty(*arguments, **options):
            result = real(*arguments, **options)
            out = options["binding"].output if "binding" in options else result
            if len(out) >= tokens:
                fault(out)
            return result

        monkeypatch.setattr(owner, name, faulty)

    return inject


def crash(out):
    raise RuntimeError("too many resources requested")


FAULTS = {
    "off by 0.5": lambda out: out[-1].mul_(1.5),
    "off by nan": lambda out: out[0].fill_(torch.nan),
    "too many resources": crash,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_falls_back_to_triton_with_every_equal_layer(spoil, fault):
    made = [layers.linear("nvfp4", "auto") for _ in range(2)]
    sound = layers.linear("fp8", "auto")[0]
    spoil("gemm", FAULTS[fault])
    with pytest.warns(FallbackWarning, match=f"runs on triton, since b12x failed.*{fault[:9]}"):
        report = gp.warm_up([made[0][0], sound], **SMALL)
    assert [unit.name.split()[0] for unit in report.units] == ["triton", "b12x"]
    for layer, w, bias in made:
        assert layer.weight_values.ndim == 4, "repacked before its next call"
        assert fault[:9] in layer.selection.rejected["b12x"]
        check_linear(layer, w, bias, 9)


def test_moe_and_attention_fall_back_too(spoil):
    (experts, weights), paged = layers.moe("nvfp4", "auto"), layers.attention("auto")
    spoil("moe", lambda out: out.mul_(1.5), tokens=3)
    spoil("attention", lambda out: out[-1].mul_(1.1), tokens=2)
    with pytest.warns(FallbackWarning):
        gp.warm_up(experts, **SMALL)
    with pytest.warns(FallbackWarning):
        paged.b12x_warmup_provider.get_b12x_warmup_unit(paged, (1,), None).compile()
    assert experts.backend == paged.backend == "triton"
    check_moe(experts, weights, 5)
    check_attention(paged, [(1, 70), (3, 9)], 3)


def test_a_pinned_layer_raises_and_stays_unusable(spoil):
    layer, w, bias = layers.linear("nvfp4")
    spoil("gemm", FAULTS["off by 0.5"])
    with pytest.raises(gp.WarmupError, match="b12x failed its check: for tokens<=16"):
        gp.warm_up(layer, **SMALL)
    with pytest.raises(ValueError, match="b12x failed its check"):
        check_linear(layer, w, bias, 9)


def test_a_layer_that_graphs_may_point_to_is_not_repacked(spoil):
    layer, w, bias = layers.linear("nvfp4", "auto")
    spoil("gemm", crash, tokens=17)
    gp.warm_up(layer, **SMALL)
    address = layer.weight_values.data_ptr()
    with pytest.raises(gp.WarmupError, match="too many resources"):
        gp.warm_up(layer, max_tokens=32)
    assert layer.weight_values.data_ptr() == address
    check_linear(layer, w, bias, 9)


def test_a_warmup_in_inference_mode_serves_calls_outside_it():
    (experts, weights), paged = layers.moe("nvfp4-a16"), layers.attention()
    with torch.inference_mode():
        check_moe(experts, weights, 1)
        check_attention(paged, [(1, 70)], 1, width=32)
        gp.warm_up([experts, paged], **SMALL)
    check_moe(experts, weights, 1)
    check_attention(paged, [(1, 70)], 1)


def test_a_very_large_moe_call_is_run_in_pieces(monkeypatch):
    monkeypatch.setattr("glowplug.backends.b12x.moe._MAX_TOKENS_PER_CALL", 16)
    check_moe(*layers.moe("nvfp4"), 33)


def test_a_field_that_could_hold_stale_weights_is_refused():
    from b12x.gemm import blockscaled

    from glowplug.backends.b12x import template

    packed = blockscaled.pack_weight(torch.zeros(8, 128).to(torch.float8_e4m3fn), torch.ones(1))
    with pytest.raises(TypeError, match="unknown here: output_scale"):
        template.make_template(packed, ["values"], shared=["scale_mma", "block_scale"])


@pytest.mark.parametrize("form", FORMATS)
def test_the_reload_rows_of_the_list_of_faults(form):
    activations = "quantized" if form == "mxfp4" else "auto"
    model, _ = check_reload_rows(partial(Model, activations=activations), form)
    linear, experts = model.attn.qkv_proj, model.experts
    assert (linear.backend == "b12x") == (form not in ("bf16", "fp8_channel"))
    assert (experts.backend == "b12x") == (form == "nvfp4")
    check_linear(linear, *linear.unpack().values(), linear.bias, 9)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_a_manager_reloads_experts_with_no_compile(name):
    (layer, _), (_, weights) = layers.moe(name), layers.moe(name)
    gp.warm_up(layer, max_tokens=1)
    named = zip(("w1", "w3", "w2"), weights, strict=True)
    with gp.freeze():
        gp.WeightManager(layer).reload({n: t for p, w in named for n, t in export(p, w).items()})
        check_moe(layer, weights, 1)


def test_parts_must_keep_one_global_scale():
    a = Checkpoint("nvfp4")
    model, keys = Model(a), a.dense["attn.k_proj.weight"]
    manager, layer, places = gp.WeightManager(model), model.attn.qkv_proj, addresses(model)
    manager.reload({"attn.k_proj.weight": keys / 4}, partial=True)
    assert_rows_close(layer.unpack()["weight"].dequantize()[256:384], keys.float() / 4, 0.15)
    with pytest.raises(ValueError, match=r"in place: .*global scale"):
        manager.reload({"attn.k_proj.weight": keys * 4}, partial=True)
    assert (layer.backend, addresses(model)) == ("b12x", places)
    assert manager.reload({"attn.k_proj.weight": keys * 4}, partial=True, replace=True).replaced
    assert layer.backend == "triton"
    check_linear(layer, *layer.unpack().values(), layer.bias, 1)
