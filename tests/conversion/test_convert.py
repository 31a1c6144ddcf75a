"""`gp.convert` on plain torch models."""

import copy
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.conversion import api
from glowplug.errors import NoBackendError, UnsupportedWarning
from tests.conversion.support import WIDTH, Model, assert_same, decoded, formats_of, inputs
from tests.support import ALL_FORMATS

EXACT = {"activations": "a16"}


@pytest.mark.parametrize("form", ALL_FORMATS)
@pytest.mark.parametrize("method", ["max", "search"])
def test_the_model_computes_with_the_rounded_weights(form, method):
    model, x = Model(), inputs()
    paths = [path for path, each in model.named_modules() if isinstance(each, nn.Linear)]
    expected = decoded(model, dict.fromkeys(paths, form), method)(x)
    assert gp.convert(model, form, method=method, strict=True, **EXACT) is model
    assert formats_of(model) == dict.fromkeys(paths, form)
    assert model.glowplug_report.converted == paths
    assert_same(model(x), expected)
    assert_same(copy.deepcopy(model)(x), expected)


def test_the_first_pattern_that_matches_counts_and_ignore_wins():
    formats = {"blocks.0.mlp.0": None, "*.mlp.*": "NVFP4", "blocks.*": "fp8_block"}
    model = gp.convert(Model(), formats, ignore="blocks.1.attn", strict=True)
    assert formats_of(model) == {
        "blocks.0.attn": "fp8_block",
        "blocks.0.mlp.2": "nvfp4",
        "blocks.1.mlp.0": "nvfp4",
        "blocks.1.mlp.2": "nvfp4",
    }
    report = model.glowplug_report
    assert list(report.kept) == ["blocks.0.mlp.0", "blocks.1.attn", "head"]
    assert not report.unsupported
    assert "head" not in formats_of(gp.convert(Model(), "mxfp8", ignore=["*.head"]))


def test_a_pattern_or_a_model_with_nothing_to_convert_warns_at_the_caller():
    with pytest.warns(UserWarning, match="matches no module") as caught:
        gp.convert(Model(), {"*.mpl.*": "nvfp4", "*": "mxfp8"}, ignore=["haed"])
    assert [str(each.message).split("'")[1] for each in caught] == ["haed", "*.mpl.*"]
    assert {each.filename for each in caught} == {__file__}
    with pytest.warns(UnsupportedWarning, match="Conv1d has no nn.Linear"):
        gp.convert(nn.Conv1d(4, 4, 1), "nvfp4")
    with pytest.warns(UnsupportedWarning, match="Model has no nn.Linear"):
        gp.convert(Model(), "nvfp4", ignore="*", strict=True)


def spoil(model):
    model.blocks[0].attn.weight.data[3, 3] = torch.nan


def enlarge_bias(model):
    model.head.bias.data[0] = 1e6


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (spoil, {}, ValueError, "blocks.0.attn.weight holds NaN"),
        (enlarge_bias, {"dtype": "fp16"}, ValueError, "head.bias has values that overflow"),
        (lambda model: model.blocks[0].attn.to("meta"), {}, ValueError, "has no values"),
        (lambda model: model.blocks[0].attn.double(), {"strict": True}, ValueError, "float64"),
        (None, {"format": "nvfp5"}, ValueError, "nvfp5"),
        (None, {"format": {}}, ValueError, "empty"),
        (None, {"format": ["nvfp4"]}, TypeError, "a format or a dict"),
        (None, {"ignore": [3]}, TypeError, "ignore"),
        (None, {"method": "best"}, ValueError, "method"),
        (None, {"strict": "yes"}, TypeError, "strict"),
        (None, {"backend": "triton"}, NoBackendError, "triton"),
        (None, {"ignore": "typo"}, UserWarning, "typo"),
    ],
)
def test_a_refused_model_is_unchanged(change, options, error, message):
    model = Model()
    if change is not None:
        change(model)
    before = [*model.modules(), *model.parameters()]
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=message):
        gp.convert(model, **{"format": "nvfp4"} | options)
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, before))
    assert not hasattr(model, "glowplug_report")


def test_each_dense_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model = Model()
    weights = [weakref.ref(each.weight) for each in model.modules() if type(each) is nn.Linear]
    alive = []

    def counting(*args, **kwargs):
        alive.append(sum(each() is not None for each in weights))
        return gp.quantize(*args, **kwargs)

    monkeypatch.setattr(api, "quantize", counting)
    with garbage_collection_paused():
        gp.convert(model, "mxfp4")
        assert alive == [7, 6, 5, 4, 3, 2, 1]
        assert not any(each() is not None for each in weights)


def test_a_shared_module_stays_shared():
    model = Model()
    model.blocks[1].attn = model.blocks[0].attn
    ignoring = gp.convert(copy.deepcopy(model), "nvfp4", ignore="blocks.1.attn")
    assert type(ignoring.blocks[0].attn) is nn.Linear
    gp.convert(model, {"blocks.1.attn": "mxfp4"})
    assert model.blocks[1].attn is model.blocks[0].attn
    assert model.blocks[0].attn.spec.format == "mxfp4"


def test_a_weight_that_stays_dense_elsewhere_stays_tied():
    model = Model()
    model.embedding = nn.Embedding(10, WIDTH)
    model.head.weight = model.embedding.weight
    model.blocks[1].attn.weight = model.blocks[0].attn.weight
    gp.convert(model, "nvfp4", strict=True)
    assert model.head.weight is model.embedding.weight
    assert list(model.glowplug_report.kept) == ["head"]


def test_a_bare_layer_is_converted_in_place():
    layer, x, calls = nn.Linear(WIDTH, 8), inputs(), []
    expected = decoded(layer, {"": "nvfp4"})(x)
    layer.register_forward_hook(lambda module, *_: calls.append(module))
    assert gp.convert(layer, "nvfp4", **EXACT) is layer
    assert type(layer) is gp.Linear
    assert not list(layer.parameters())
    assert_same(layer(x), expected)
    assert calls == [layer]


def test_hooks_and_their_handles_keep_working():
    model, x = Model().eval(), inputs()
    plain = decoded(model, {"head": "mxfp8"})
    before = model.head.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    after = model.head.register_forward_hook(lambda *call: call[3] + 1, with_kwargs=True)
    model.head.tag = "mine"
    gp.convert(model, {"head": "mxfp8"}, **EXACT)
    assert (model.head.tag, model.head.training) == ("mine", False)
    assert_same(model(x), plain.head(plain.blocks(x) * 2) + 1)
    before.remove()
    after.remove()
    assert_same(model(x), plain(x))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class OnlyInitialised(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.orthogonal_(self.weight)


def patched():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.forward = torch.relu
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(WIDTH, WIDTH), "subclass with its own forward"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), "is computed"),
        (lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)), "is computed"),
        (patched, "forward has been replaced"),
        (lambda: nn.Sequential(nn.AdaptiveAvgPool1d(40), nn.Linear(40, WIDTH)), "multiple of 16"),
    ],
)
def test_what_cannot_be_converted_stays_with_a_warning(make, reason):
    model, x = nn.Sequential(make(), OnlyInitialised(WIDTH, 8)).eval(), inputs()
    expected = decoded(model[1], {"": "nvfp4"})(model[0](x))
    with pytest.raises(ValueError, match=reason):
        gp.convert(model, "nvfp4", strict=True)
    with pytest.warns(UnsupportedWarning, match=reason):
        gp.convert(model, "nvfp4", **EXACT)
    assert formats_of(model) == {"1": "nvfp4"}
    assert_same(model(x), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_torch_s_encoder_leaves_its_fast_path():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 96, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), inputs()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    formats = {f"layers.{i}.linear{j}": "mxfp8" for i in (0, 1) for j in (1, 2)}
    twin = decoded(model, formats)
    with pytest.warns(UnsupportedWarning, match="MultiheadAttention reads its weight"):
        gp.convert(model, "mxfp8", **EXACT)
    assert formats_of(model) == formats
    assert_same(model(x), twin(x))
    actual, expected = (each(x, src_key_padding_mask=padding) for each in (model, twin))
    assert_same(actual[~padding], expected[~padding])


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "direct", "helper", "described", "initialised":
            self.add_module(name, nn.Linear(WIDTH, WIDTH))
        self.inner = nn.ModuleDict({"direct": nn.Linear(WIDTH, WIDTH)})
        self.indexed = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.looped = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.asked = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        self.init_weights()

    def init_weights(self):
        nn.init.eye_(self.initialised.weight)

    def _fuse_and_multiply(self, x):
        return x @ self.helper.weight.T

    def loop(self, x):
        for layer in self.looped:
            x = F.linear(x, layer.weight)
        return x

    def forward(self, x):
        x = x.to(self.described.weight.dtype).to(next(self.asked.parameters()).device)
        x = self.described(self.initialised(self.inner["direct"](self.asked(x))))
        x = self.indexed[0](x) @ self.indexed[1].weight @ self.direct.weight
        return self.loop(self._fuse_and_multiply(x))


def test_only_layers_whose_values_an_owner_uses_stay():
    model, x = Reader(), inputs()
    dense = copy.deepcopy(model)
    with pytest.warns(UnsupportedWarning):
        gp.convert(model, "fp8_channel", **EXACT)
    staying = {"direct", "helper", "indexed.1", "looped.0", "looped.1", "asked.0"}
    assert set(model.glowplug_report.unsupported) == staying
    assert_same(model(x), decoded(dense, formats_of(model))(x))


def test_a_meta_model_is_filled_later_and_reloads_keep_the_method():
    dense, newer, x = Model(), Model(), inputs()
    with torch.device("meta"):
        model = Model()
    with pytest.raises(ValueError, match="has no values"):
        gp.convert(model, "nvfp4", device="cpu")
    gp.convert(model, "nvfp4", method="search", **EXACT)
    gp.WeightManager(model).load(dense.state_dict(), "cpu")
    assert_same(model(x), decoded(dense, formats_of(model), "search")(x))
    assert gp.WeightManager(model).reload(newer.state_dict()).graphs_valid
    assert_same(model(x), decoded(newer, formats_of(model), "search")(x))


def test_a_second_conversion_takes_only_what_is_still_dense():
    model = gp.convert(Model(), {"*.mlp": "nvfp4"})
    first = model.blocks[0].mlp[0]
    gp.convert(model, {"*.mlp": "nvfp4"}, strict=True)
    with pytest.warns(UnsupportedWarning, match="it is already nvfp4"):
        gp.convert(model, "mxfp8")
    assert model.blocks[0].mlp[0] is first
    assert model.head.spec.format == "mxfp8"
    assert (len(model.glowplug_report.converted), model.glowplug_report.kept) == (7, {})


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_float32_model_runs_under_autocast(dtype):
    model, x = Model(), inputs()
    dense = copy.deepcopy(model)
    gp.convert(model, "mxfp8", ignore="*.attn", dtype=dtype, **EXACT)
    with torch.autocast("cpu", torch.bfloat16):
        actual = model(x)
    assert actual.dtype == (dtype or torch.float32)
    expected = decoded(dense, formats_of(model))(x)
    torch.testing.assert_close(actual.float(), expected, atol=0.03, rtol=0.02)
    with pytest.raises(TypeError, match="x must be"):
        model.head(x.half())


def test_a_conversion_in_inference_mode_gives_ordinary_tensors():
    with torch.inference_mode():
        model = gp.convert(Model(), "nvfp4")
    assert not any(buffer.is_inference() for buffer in model.buffers())


def test_strict_refuses_a_slow_back_end_on_a_gpu():
    with gp.offline("sm90"):
        model = gp.convert(Model().bfloat16(), "nvfp4", device="meta", strict=True)
        assert model.head.backend == "triton"
        assert model.blocks[0].norm.weight.is_meta
        with pytest.raises(ValueError, match="slow torch back end"):
            gp.convert(Model(), "nvfp4", device="meta", strict=True)


def test_offloaded_blocks_are_refused():
    model = gp.blocks.offload_blocks(Model(), "cpu", block_attrs="blocks")
    with pytest.raises(ValueError, match="restore_blocks"):
        gp.convert(model, "nvfp4")


def test_a_float32_model_computes_in_16_bits_without_autocast():
    dense, x = Model(), inputs()
    model = gp.convert(copy.deepcopy(dense), "nvfp4", dtype=torch.bfloat16, activations="a16")
    assert model.head.dtype == torch.bfloat16
    torch.testing.assert_close(model(x), decoded(dense, formats_of(model))(x), atol=0.03, rtol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused():
    with pytest.raises(TypeError, match="TorchScript"):
        gp.convert(torch.jit.script(nn.Sequential(nn.Linear(32, 32))), "nvfp4")


def test_strict_still_holds_when_the_model_meets_its_gpu():
    model = gp.convert(Model().to("meta"), "nvfp4", strict=True)
    with pytest.raises(gp.WarmupError, match=r"strict=True, and .* slow torch back end"):
        gp.warm_up(model, target="sm90")
