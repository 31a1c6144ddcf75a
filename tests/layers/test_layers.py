"""The layers as ordinary modules."""

import copy

import pytest
import torch
from safetensors.torch import load, save
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from tests.samples import Block, block_inputs
from tests.support import BF16, FORMATS, FP16, Batch, assert_rows_close, uneven, weight

formats = pytest.mark.parametrize("form", FORMATS)


def addresses(module):
    return {name: buffer.data_ptr() for name, buffer in module.named_buffers()}


@formats
def test_a_state_dict_loads_in_place_through_safetensors(form):
    source, loaded, inputs = Block(form), Block(form), block_inputs([(3, 9)])
    before = addresses(loaded)
    assert not torch.equal(loaded(*inputs), source(*inputs))
    loaded.load_state_dict(load(save(source.state_dict())))
    assert torch.equal(loaded(*inputs), source(*inputs))
    assert addresses(loaded) == before
    torch.testing.assert_close(
        dict(loaded.named_buffers()), dict(source.named_buffers()), rtol=0, atol=0
    )


def test_version_1_of_the_state_dict():
    state = {
        "weight_values": torch.full((2, 8), 0x72, dtype=torch.uint8),
        "weight_scales": torch.full((2, 1), 2.0).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([1.0, 0.5]),
        "bias": torch.tensor([0.0, 1.0], dtype=BF16),
        "glowplug_version": torch.tensor(1),
    }
    layer = gp.Linear(weight("nvfp4", 2, 16), torch.zeros(2))
    layer.load_state_dict(state)
    assert layer(torch.ones(16, dtype=BF16)).tolist() == [112, 57]
    assert layer.state_dict().keys() == state.keys()


def test_a_meta_layer_takes_a_state_dict_by_assignment():
    source, x = gp.Linear(weight("nvfp4", 8, 32)), uneven(2, 32, dtype=BF16)
    with gp.offline("sm90"):
        layer = gp.Linear(weight("nvfp4", 8, 32).to("meta"))
    with pytest.raises(RuntimeError, match="assign=True"):
        layer.load_state_dict(source.state_dict())
    layer.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(layer(x), source(x))


def test_attention_with_no_state_leaves_the_meta_device_by_a_move():
    layer = gp.PagedAttention(2, 1, 16, device="meta")
    assert layer.half().device.type == "meta"
    batch = Batch.make(layer.to("cpu").spec, [(2, 9)])
    assert_rows_close(layer(*batch.on("cpu")), batch.expected(layer))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": torch.zeros(9)}, r"bias must be bfloat16 \[8\]"),
        ({"weight_scales": torch.ones(8, 2)}, "weight_scales must be float8_e4m3fn"),
        ({"weight_global_scale": torch.full((8,), torch.nan)}, "must be finite"),
        ({"glowplug_version": torch.tensor(2)}, "version is 2"),
        ({"weight_scales": None}, "lacks weight_scales"),
        ({"weight_input_scale": torch.ones(())}, "no place for weight_input_scale"),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, message):
    layer, other = (gp.Linear(weight("nvfp4", 8, 32), torch.randn(8)) for _ in range(2))
    x = uneven(2, 32, dtype=BF16)
    before = layer(x)
    state = {name: t for name, t in (other.state_dict() | change).items() if t is not None}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer(x), before)


@formats
def test_layers_own_their_storage(form):
    w, bias, x = weight(form, 8, 32), torch.randn(8).to(BF16), uneven(2, 32, dtype=BF16)
    layer = gp.Linear(w, bias)
    twin, expected, dense, kept = copy.deepcopy(layer), layer(x), w.dequantize(), bias.clone()
    layer.load_state_dict(gp.Linear(weight(form, 8, 32), torch.zeros(8)).state_dict())
    assert torch.equal(twin(x), expected)
    assert torch.equal(w.dequantize(), dense)
    assert torch.equal(bias, kept)


@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
@pytest.mark.parametrize(
    "convert", [lambda m: m.half(), lambda m: m.to(FP16), lambda m: m.type(FP16)]
)
def test_a_new_dtype_leaves_packed_weights_alone(form, convert):
    block = Block(form)
    dense = {role: w.dequantize() for role, w in block.moe.unpack().items()}
    convert(block)
    for role, w in block.moe.unpack().items():
        assert torch.equal(w.dequantize(), dense[role])
    inputs = [t.half() if getattr(t, "dtype", None) == BF16 else t for t in block_inputs([(2, 2)])]
    assert block(*inputs).dtype == FP16


def test_what_a_user_adds_to_a_layer_is_kept_like_any_state():
    source, loaded = (gp.Linear(weight("nvfp4", 8, 32)) for _ in range(2))
    for layer in source, loaded:
        layer.register_buffer("smoothing", torch.rand(32))
        layer.adapter = torch.nn.Linear(32, 8)
    state = {name.upper(): tensor for name, tensor in source.state_dict().items()}

    def lower(module, state, *_):
        state.update({name.lower(): state.pop(name) for name in list(state)})

    loaded.register_load_state_dict_pre_hook(lower)
    loaded.load_state_dict(state)
    assert torch.equal(loaded.smoothing, source.smoothing)
    assert torch.equal(loaded.adapter.weight, source.adapter.weight)
    assert torch.equal(loaded.weight_values, source.weight_values)
    assert loaded.half().smoothing.dtype == loaded.adapter.weight.dtype == FP16


@formats
def test_autocast_changes_nothing(form):
    block = Block(form, dtype=FP16)
    inputs = [t.half() if getattr(t, "dtype", None) == BF16 else t for t in block_inputs([(2, 9)])]
    with torch.autocast("cpu", BF16):
        inside = block(*inputs)
    assert torch.equal(inside, block(*inputs))


def test_a_layer_selects_again_when_it_moves():
    block = Block("nvfp4")
    assert block.linear.backend == "torch"
    assert "NVIDIA GPU" in block.linear.selection.rejected["triton"]
    with gp.offline("sm120"):
        block.to("meta")
        assert [layer.backend for layer in block.children()] == ["triton"] * 3
        assert block.moe.up_values.shape == (4, 1, 4, 128, 64)
        assert copy.deepcopy(block).moe.backend == "triton"
    block.to_empty(device="cpu")
    assert block.linear.backend == "torch"
    assert block.moe.up_values.shape == (4, 128, 256)


def test_a_pinned_back_end_never_falls_back(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="Triton needs an NVIDIA GPU"):
        gp.Linear(weight("nvfp4", 8, 32), backend="triton")
    with gp.offline("sm120"):
        waiting = gp.Linear(weight("nvfp4", 8, 32), backend="triton")
        with pytest.raises(ValueError, match="Triton needs an NVIDIA GPU"):
            waiting(uneven(1, 32, dtype=BF16))
        assert waiting.to("meta").backend == "triton"
        with pytest.raises(ValueError, match="head size"):
            gp.PagedAttention(1, 1, 1024, device="meta", backend="triton")


@formats
def test_torch_compile_has_one_graph_for_all_sizes_and_layers(form):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    for block in (Block(form), Block(form)):
        compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
        # Dynamo ties sizes that happen to be equal, so the first batch has none that are.
        for sequences in ([(9, 370), *[(2, 9)] * 6], [(9, 140), (3, 3), (1, 9)]):
            inputs = block_inputs(sequences)
            twins = copy.deepcopy(inputs)
            assert torch.equal(compiled(*inputs), block(*twins))
            torch.testing.assert_close(inputs[1:3], twins[1:3], rtol=0, atol=0, equal_nan=True)
    assert len(graphs) == 1
    assert sum("glowplug" in str(node.target) for node in graphs[0].graph.nodes) == 4


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_raises_through_attention(compiled):
    torch.compiler.reset()
    block, inputs = Block(), block_inputs([(3, 9)])
    inputs[0].requires_grad_()
    y = (torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block)(*inputs)
    with pytest.raises(RuntimeError, match="no backward pass"):
        y.sum().backward()


@pytest.mark.parametrize("tokens", [1, 5])
def test_eager_calls_skip_the_custom_ops_and_read_no_values(tokens):
    seen = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(str(function))
            return function(*args, **(kwargs or {}))

    # Meta tensors have no values, so any read would raise.
    block, inputs = Block("nvfp4", "meta"), block_inputs([(tokens, 9)], "meta")
    with Record():
        assert block(*inputs).shape == (tokens, 512)
    assert seen
    assert not any("glowplug" in name for name in seen)


def test_zero_tokens():
    inputs = block_inputs([(0, 5)])
    inputs[6] = inputs[6].long()
    assert Block()(*inputs).shape == (0, 512)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[:, :100], r"x must be \[3, 512\], got \[3, 100\]"),
        (0, lambda x: x.float(), "x must be bfloat16, got float32"),
        (0, lambda x: x.to("meta"), "x must be on cpu, got meta"),
        (0, lambda x: x.tolist(), "x must be a tensor, got list"),
        (1, lambda cache: cache[:, :16], r"k_cache must be \[pages, 64, 1, 128\]"),
        (2, lambda cache: cache[:1], r"v_cache must be \[3, 64, 1, 128\]"),
        (3, lambda table: table.long(), "page_table must be int32, got int64"),
        (4, lambda lengths: lengths.repeat(2), r"seq_lens must be \[1\]"),
        (5, lambda starts: starts[:1], r"cu_seqlens_q must be \[2\]"),
        (6, lambda slots: slots[:2], r"slots must be \[3\]"),
        (7, lambda ids: ids[:, :1], r"topk_ids must be \[3, 2\]"),
        (8, lambda scores: scores.half(), "topk_weights must be float32"),
        (9, lambda longest: 0, "max_query_len must be between 1"),
        (9, torch.tensor, "max_query_len must be an integer"),
    ],
)
def test_bad_inputs_are_refused_with_the_cause(index, change, message):
    inputs = block_inputs([(3, 9)])
    inputs[index] = change(inputs[index])
    with pytest.raises((TypeError, ValueError), match=message):
        Block()(*inputs)


DENSE = torch.ones(2, 16, 16)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gp.Linear(DENSE), r"weight must be \[N, K\]"),
        (lambda: gp.Linear("w"), "must be a QuantizedWeight or a tensor"),
        (lambda: gp.Linear(DENSE[0], torch.ones(3)), r"bias must be \[16\]"),
        (lambda: gp.Linear(DENSE[0], dtype=torch.int8), "dtype must be one of"),
        (lambda: gp.Linear(DENSE[0], backend="cutlass"), "unknown backend 'cutlass'"),
        (lambda: gp.Linear(DENSE[0], activations="a8"), "unknown activations 'a8'"),
        (lambda: gp.MoE(DENSE, DENSE, DENSE[:1], top_k=1), r"down must be \[2, 16, 16\]"),
        (lambda: gp.MoE(DENSE, gp.quantize(DENSE, "nvfp4"), DENSE, top_k=1), "up is nvfp4"),
        (lambda: gp.MoE(DENSE, DENSE, DENSE, top_k=0), "top_k must be between 1"),
        (lambda: gp.MoE(DENSE, DENSE, DENSE, top_k=1, act_fn="tanh"), "unknown act_fn"),
        (lambda: gp.PagedAttention(6, 4, 64), "must be a multiple of num_kv_heads"),
        (lambda: gp.PagedAttention(4, 4, 64, scale=0), "scale must be positive"),
        (lambda: gp.PagedAttention(4, 4, 64, device="gpu"), "unknown device"),
        (lambda: gp.PagedAttention(4, 4, 64, window=0), "window must be between 1"),
        (lambda: gp.PagedAttention(4, 4, 64, softcap=-1), "softcap must be positive"),
        (lambda: gp.PagedAttention(4, 4, 64, sinks=torch.ones(3)), r"sinks must be \[4\]"),
        (lambda: gp.PagedAttention(1, 1, 64, sinks=torch.ones(1) / 0), "NaN or infinity"),
        (lambda: gp.PagedAttention(4, 4, 64, k_scale=2.0), "only to an FP8 cache"),
        (lambda: gp.PagedAttention(4, 4, 64, kv_dtype="fp8", v_scale=torch.zeros(1)), "positive"),
        (
            lambda: gp.PagedAttention(4, 4, 64, kv_dtype="fp8", v_scale=torch.ones(4)),
            "v_scale must",
        ),
        (lambda: gp.PagedAttention(4, 4, 64, kv_dtype=torch.float8_e5m2), "kv_dtype must be one"),
        (lambda: gp.MoE(None, DENSE, DENSE, top_k=1, act_fn="swigluoai"), "needs a gate"),
        (lambda: gp.MoE(None, DENSE, DENSE, top_k=1, act_fn="clamped_silu"), "needs a gate"),
        (lambda: gp.MoE(None, DENSE, DENSE, top_k=1, gate_bias=DENSE[:, 0]), "needs a gate"),
        (lambda: gp.MoE(DENSE, DENSE, DENSE, top_k=1, up_bias=DENSE[0]), r"must be \[2, 16\]"),
        (lambda: gp.MoE(DENSE, DENSE, DENSE, top_k=1, expert_map=[0, 2]), "0 to 1"),
        (lambda: gp.MoE(DENSE, DENSE, DENSE, top_k=1, expert_map=torch.ones(3)), "got float32"),
    ],
)
def test_bad_layers_are_refused_with_the_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_attention_keeps_its_scales_and_sinks_exact_and_loads_them_whole():
    def make(scale):
        return gp.PagedAttention(2, 1, 16, kv_dtype="fp8", k_scale=scale, sinks=torch.randn(2))

    source, layer = make(0.1), make(2.0)
    before, state = addresses(layer), load(save(source.half().state_dict()))
    with pytest.raises(RuntimeError, match="left unchanged: v_scale must be positive"):
        layer.load_state_dict(state | {"v_scale": torch.tensor(0.0)})
    assert layer.k_scale == 2
    layer.load_state_dict(state)
    assert (layer.k_scale, layer.sinks.dtype) == (torch.tensor(0.1), torch.float32)
    assert torch.equal(layer.sinks, source.sinks)
    assert addresses(layer) == before
    assert source.spec.kv_dtype == torch.float8_e4m3fn
    waiting = make(2.0).to("meta")
    waiting.load_state_dict(state, assign=True)
    assert waiting.device == waiting.anchor.device == waiting.k_scale.device == source.device
    assert not gp.PagedAttention(2, 1, 16).state_dict()


def test_features_survive_copying_and_torch_compile():
    attention = gp.PagedAttention(2, 1, 16, kv_dtype="fp8", v_scale=3.0, sinks=torch.ones(2))
    moe = gp.MoE(None, DENSE, DENSE, top_k=1, down_bias=DENSE[:, 0], expert_map=[1, -1, 0])
    routes = torch.tensor([[2], [1]]), torch.ones(2, 1)
    torch.compiler.reset()
    for layer, inputs in (
        (attention, Batch.make(attention.spec, [(2, 9)]).on("cpu")),
        (moe, (uneven(2, 16, dtype=BF16), *routes)),
    ):
        compiled = torch.compile(copy.deepcopy(layer), backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(*inputs), layer(*inputs))
    with pytest.raises(RuntimeError, match="left unchanged: expert_map"):
        moe.load_state_dict(moe.state_dict() | {"expert_map": torch.full((3,), 2).int()})
    assert moe.half().expert_map.tolist() == [1, -1, 0]
