"""Linear layers whose weight another module uses stay as they are."""

import pytest
import torch
from torch import nn

from tests.hf.support import transformers

weight_readers = pytest.importorskip("glowplug.hf.weight_readers")


def holding(cls, **children):
    module = cls()
    for name, child in children.items():
        module.add_module(name, child)
    return module


class Mixer(nn.Module):
    """Uses four weights in four ways, and needs no values of `called`."""

    def forward(self, x):
        scaled = [x * self.in_comprehension.weight.sum() for _ in range(2)]
        return self.called(scaled[0]) @ self.in_forward.weight + self.norm.weight

    @property
    def transposed(self):
        return self.in_property.weight.T

    def describe(self):
        if isinstance(self.called.weight, torch.Tensor):
            return self.called.weight.dtype, self.called.weight.device, self.called.weight.size(0)

    @torch.no_grad()
    def clip(self):
        self.in_decorated.weight.clamp_(-1, 1)

    def _init_weights(self):
        self.called.weight.zero_()


@pytest.mark.parametrize("cls", [Mixer, type("Subclass", (Mixer,), {})])
def test_a_user_s_class_keeps_only_the_layers_whose_weight_it_uses(cls):
    used = "in_forward", "in_comprehension", "in_property", "in_decorated"
    mixer = holding(cls, **{name: nn.Linear(2, 2) for name in (*used, "called")})
    model = holding(nn.Module, block=holding(nn.Module, mixer=mixer))
    for name in used:
        assert weight_readers.find_weight_reader(model, f"block.mixer.{name}") is mixer
    assert weight_readers.find_weight_reader(model, "block.mixer.called") is None


def test_only_an_inner_model_keeps_its_tied_head():
    cls = type("Inner", (nn.Module,), {"_tied_weights_keys": {"lm_head.weight": "embed.weight"}})
    inner = holding(cls, lm_head=nn.Linear(2, 2), head=nn.Linear(2, 2))
    model = holding(nn.Module, inner=inner)
    assert weight_readers.find_weight_reader(model, "inner.lm_head") is inner
    assert weight_readers.find_weight_reader(model, "inner.head") is None
    assert weight_readers.find_weight_reader(inner, "lm_head") is None


def test_t5_only_asks_for_a_dtype_so_none_of_its_layers_stays():
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    model = transformers.T5EncoderModel(config)
    linears = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    assert "encoder.block.0.layer.1.DenseReluDense.wo" in linears
    assert not any(weight_readers.find_weight_reader(model, path) for path in linears)


def test_torch_s_own_encoder_layer_reads_its_weights():
    model = holding(nn.Module, layer=nn.TransformerEncoderLayer(4, 1, 4))
    assert weight_readers.find_weight_reader(model, "layer.linear1") is model.layer
