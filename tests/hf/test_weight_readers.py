"""Linear layers whose weight another module uses stay as they are."""

import re
from pathlib import Path

import pytest
from packaging.version import Version
from torch import nn

from tests.hf.support import transformers

weight_readers = pytest.importorskip("glowplug.hf.weight_readers")


def holding(cls, **children):
    module = cls()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def test_a_listed_class_and_its_subclasses_keep_only_the_listed_layers():
    listed = type("JambaMambaMixer", (nn.Module,), {})
    for cls in listed, type("Mine", (listed,), {}):
        mixer = holding(cls, dt_proj=nn.Linear(2, 2), in_proj=nn.Linear(2, 2))
        model = holding(nn.Module, block=holding(nn.Module, mixer=mixer))
        assert weight_readers.find_weight_reader(model, "block.mixer.dt_proj") is mixer
        assert weight_readers.find_weight_reader(model, "block.mixer.in_proj") is None


def test_only_an_inner_model_keeps_its_tied_head():
    cls = type("Inner", (nn.Module,), {"_tied_weights_keys": {"lm_head.weight": "embed.weight"}})
    inner = holding(cls, lm_head=nn.Linear(2, 2), head=nn.Linear(2, 2))
    model = holding(nn.Module, inner=inner)
    assert weight_readers.find_weight_reader(model, "inner.lm_head") is inner
    assert weight_readers.find_weight_reader(model, "inner.head") is None
    assert weight_readers.find_weight_reader(inner, "lm_head") is None


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="the table was made for 5.27"
)
def test_the_table_has_every_module_of_transformers_that_reads_a_weight():
    found = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for definition in path.read_text(encoding="utf-8").split("\nclass ")[1:]:
            name, _, body = definition.partition("(nn.Module):")
            if not name.isidentifier() or ".weight" not in body:
                continue
            linears = set(re.findall(r"self\.(\w+) = nn\.Linear\(", body))
            read = set(re.findall(r"self\.(\w+)\.weight\b", body))
            found |= {(name, layer) for layer in linears & read}
    assert ("JambaMambaMixer", "dt_proj") in found
    table = weight_readers.WEIGHT_READERS
    assert {(name, layer) for name, layer in found if layer not in table.get(name, ())} == set()
