import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from glowplug.blocks import (
    get_blocks_attr_names,
    get_blocks_from_dit,
    offload_blocks,
    regionally_compile,
    set_blocks_attr_names,
)
from tests.blocks.support import Block, Model


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.listed = nn.ModuleList([Block(), Block()])
        self.keyed = nn.ModuleDict({"b": Block(), "a": Block()})
        self.inner = nn.ModuleDict({"stack": nn.Sequential(Block(), nn.Sequential(Block()))})
        self.single, self.absent, self.number = Block(), None, 3


def declaring(**declarations):
    return type("Declaring", (Parts,), declarations)()


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        ("listed", ["listed.0", "listed.1"]),
        (["keyed"], ["keyed.b", "keyed.a"]),
        ("inner.stack", ["inner.stack.0", "inner.stack.1"]),
        (("single", "absent", "listed.1"), ["single", "listed.1"]),
        (["listed.1", "listed", "listed.0.mlp"], ["listed.1", "listed.0"]),
    ],
)
def test_each_way_to_name_blocks_finds_them_and_leaks_nowhere(names, paths):
    subclass, instance, explicit = (
        declaring(_layerwise_offload_blocks_attrs=names),
        Parts(),
        Parts(),
    )
    set_blocks_attr_names(instance, names)
    listed = [names] if isinstance(names, str) else list(names)
    for model, given in (subclass, None), (instance, None), (explicit, names):
        assert get_blocks_from_dit(model, given) == (listed, [*map(model.get_submodule, paths)])
    get_blocks_attr_names(instance).append("keyed")
    assert get_blocks_attr_names(instance) == listed
    assert get_blocks_attr_names(explicit) == get_blocks_attr_names(Parts()) == []


@pytest.mark.parametrize("names", ["keyed", ["keyed"]])
def test_the_old_spelling_warns_and_overrides_a_base_class(names):
    base = type(declaring(_layerwise_offload_blocks_attrs=["listed"]))
    model = type("Old", (base,), {"_layerwise_offload_blocks_attr": names})()
    with pytest.warns(DeprecationWarning, match="Old._layerwise_offload_blocks_attr is") as caught:
        assert get_blocks_attr_names(model) == ["keyed"]
    assert caught[0].filename == __file__
    assert get_blocks_from_dit(model, "single")[1] == [model.single]
    set_blocks_attr_names(model, "listed")
    assert get_blocks_attr_names(model) == ["listed"]


@pytest.mark.parametrize("attribute", ["_repeated_blocks", "_no_split_modules"])
def test_classes_give_paths_that_find_the_same_blocks(attribute):
    model = declaring(**{attribute: "Block"})
    names, blocks = get_blocks_from_dit(model)
    assert names == ["listed", "keyed", "inner.stack.0", "inner.stack.1", "single"]
    assert blocks == [module for module in model.modules() if type(module) is Block]
    assert get_blocks_from_dit(model, names)[1] == blocks


def test_wrappers_and_parents_are_seen_through():
    model = Model()
    blocks = list(model.blocks)
    model.blocks[0] = checkpoint_wrapper(blocks[0])
    model.blocks[1] = torch.compile(blocks[1], backend="eager")
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    assert get_blocks_from_dit(wrapped) == (["blocks"], blocks)
    assert get_blocks_from_dit(nn.ModuleDict({"dit": wrapped})) == (["dit.blocks"], blocks)
    set_blocks_attr_names(wrapped, "blocks.0.mlp")
    assert get_blocks_from_dit(model)[1] == [blocks[0].mlp]


@pytest.mark.parametrize(
    ("attribute", "value", "error", "message"),
    [
        ("_layerwise_offload_blocks_attrs", ["inner.stak"], ValueError, "no attribute 'stak'"),
        ("_layerwise_offload_blocks_attrs", "number", TypeError, "is a int, not a module"),
        ("_layerwise_offload_blocks_attrs", [1], TypeError, "list of strings"),
        ("_layerwise_offload_blocks_attrs", "absent", ValueError, "there are no modules"),
        ("_repeated_blocks", ["Block", "Blok"], ValueError, "'Blok', but no module"),
    ],
)
def test_a_wrong_name_says_where_it_was_declared(attribute, value, error, message):
    heir = type("Heir", (type(declaring(**{attribute: value})),), {})()
    with pytest.raises(error, match=f"Declaring.{attribute} .*{message}"):
        get_blocks_from_dit(heir)
    model = Parts()
    setattr(model, attribute, value)
    with pytest.raises(error, match=f"{attribute} of this Parts instance .*{message}"):
        get_blocks_from_dit(model)


def test_bad_input_changes_nothing():
    model = Model()
    with pytest.raises(ValueError, match="no attribute 'layers'"):
        set_blocks_attr_names(model, ["blocks.0", "layers"])
    assert get_blocks_attr_names(model) == ["blocks"]
    with pytest.raises(TypeError, match="must be a torch module"):
        get_blocks_from_dit("model")
    with pytest.raises(ValueError, match="Parts names none in _repeated_blocks"):
        get_blocks_from_dit(Parts())


def test_an_empty_list_does_not_hide_the_old_spelling_beside_it():
    class Both(Model):
        _layerwise_offload_blocks_attrs, _layerwise_offload_blocks_attr = (), "blocks.1"

    with pytest.warns(DeprecationWarning, match="deprecated"):
        assert get_blocks_attr_names(Both()) == ["blocks.1"]


@pytest.mark.parametrize(
    "tool",
    [
        get_blocks_from_dit,
        lambda model: regionally_compile(model, backend="eager"),
        lambda model: offload_blocks(model, "cpu"),
    ],
    ids=["get_blocks_from_dit", "regionally_compile", "offload_blocks"],
)
def test_the_warning_for_a_childs_old_spelling_points_at_the_caller(tool):
    class Old(nn.Module):
        _layerwise_offload_blocks_attr = "blocks"

        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Linear(2, 2)])

    with pytest.warns(DeprecationWarning, match="deprecated") as caught:
        tool(nn.Sequential(nn.Sequential(Old())))
    ours = [each for each in caught if "Old._layerwise" in str(each.message)]
    assert [each.filename for each in ours] == [__file__]
