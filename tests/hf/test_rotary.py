"""RoPE never reaches `bmm`, for whose outer products newer torch compiles a Triton kernel."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from tests.hf.support import padded, tiny

PER_LAYER_TYPE = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
MODELS = {"llama": {}, "gemma3_text": {**PER_LAYER_TYPE, "head_dim": 16}, "olmo3": PER_LAYER_TYPE}


class MatmulRotaryEmbedding(nn.Module):
    """Takes the product with `@`, as transformers 5.17 does, whichever release is installed."""

    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.logspace(0, -4, 8), persistent=False)

    def forward(self, x, position_ids, layer_type=None):
        columns = self.inv_freq[None, :, None].expand(len(position_ids), -1, 1)
        angles = (columns @ position_ids[:, None, :].float()).mT.repeat(1, 1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class OuterProducts(TorchDispatchMode):
    """Counts the outer products that reach `bmm` while `module` runs."""

    def __init__(self, module):
        super().__init__()
        self.count, self.inside = 0, False
        module.register_forward_pre_hook(lambda *_: setattr(self, "inside", True))
        module.register_forward_hook(lambda *_: setattr(self, "inside", False))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.inside and func is torch.ops.aten.bmm.default and args[0].shape[2] == 1:
            self.count += 1
        return func(*args, **(kwargs or {}))


def run(model, batch):
    with OuterProducts(model.model.rotary_emb) as products:
        return model(**batch).logits, products.count


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("own_rotary", [True, False])
def test_rotary_embeddings_give_the_same_values_without_bmm(family, own_rotary):
    stock, batch = tiny(family, **MODELS[family]), padded(7, 7)
    if not own_rotary:
        stock.model.rotary_emb = MatmulRotaryEmbedding()
    model = gp.hf.convert(copy.deepcopy(stock))
    (expected, stock_products), (logits, products) = run(stock, batch), run(model, batch)
    assert own_rotary or stock_products > 0
    assert products == 0
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_reads_its_own_frequencies(duplicate):
    model = tiny("llama")
    model.model.rotary_emb = MatmulRotaryEmbedding()
    rotary = duplicate(gp.hf.convert(model).model.rotary_emb)
    rotary.inv_freq.zero_()
    with OuterProducts(rotary) as products:
        _, sin = rotary(torch.empty(0), position_ids=torch.arange(5)[None])
    assert (products.count, sin.any()) == (0, False)
