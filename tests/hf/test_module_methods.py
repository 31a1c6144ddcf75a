"""Counting a converted model's parameters, and casts that its layers refuse."""

import copy
import io

import pytest
import torch

import glowplug as gp
from tests.hf.support import tiny


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"quantize_head": "fp8_channel"}), ("gpt_oss", {"quantize_head": "mxfp4"})],
)
def test_num_parameters_is_the_dense_models(family, options):
    stock = tiny(family)
    model = gp.hf.convert(copy.deepcopy(stock), quantize="nvfp4", **options)
    torch.save(model, file := io.BytesIO())
    for each in model, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert each.num_parameters() == stock.num_parameters()
        assert each.model.num_parameters() == stock.model.num_parameters()
        assert each.num_parameters(False, True) == stock.num_parameters(exclude_embeddings=True)
    # Nothing but the method refers to this copy by the time that it is called.
    assert copy.deepcopy(model).num_parameters() == stock.num_parameters()

    model.model.norm.requires_grad_(True)
    assert model.num_parameters(only_trainable=True) == 64
    assert model.get_memory_footprint() < stock.get_memory_footprint() / 2
    for each in model, stock:
        del each.model.layers[1]
    assert model.num_parameters() == stock.num_parameters()


CASTS = {
    "double": lambda model: model.double(),
    "fp8": lambda model: model.to(torch.float8_e4m3fn),
    "a move too": lambda model: model.to("meta", torch.float64),
    "integers": lambda model: model.type(torch.int32),
    "the decoder": lambda model: model.model.double(),
    "a wrapper": lambda model: torch.nn.Sequential(model).double(),
}


def test_a_refused_cast_leaves_the_model_as_it_was():
    model = copy.deepcopy(gp.hf.convert(tiny("mixtral"), quantize="nvfp4"))
    ids = torch.randint(2, 96, (1, 5))
    expected = model(ids).logits
    for name, cast in CASTS.items():
        with pytest.raises((TypeError, ValueError), match="dtype"):
            cast(model)
        assert {(p.dtype, p.is_cpu) for p in model.parameters()} == {(torch.float32, True)}, name
        assert torch.equal(model(ids).logits, expected), name
    assert model.to(torch.bfloat16) is model
    assert model(ids).logits.dtype == torch.bfloat16


def test_so_does_one_of_any_converted_model_even_after_an_offload():
    model = gp.convert(tiny("llama"), "nvfp4", ignore=["lm_head"])
    gp.blocks.restore_blocks(gp.blocks.offload_blocks(model, "cpu"))
    with pytest.raises((TypeError, ValueError), match="dtype"):
        model.double()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
