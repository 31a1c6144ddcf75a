"""Telling users' hooks from transformers' own, and noticing changes to a model's modules."""

import weakref

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug._util.modules import has_global_hook
from tests.hf.support import tiny

hooks = pytest.importorskip("glowplug.hf.hooks", exc_type=ImportError)
watches = pytest.importorskip("glowplug.hf.watches", exc_type=ImportError)


def do_nothing(*arguments):
    return None


def test_only_a_users_hooks_count():
    model = tiny("llama")
    model(torch.tensor([[3, 4]]), output_hidden_states=True)
    block = model.model.layers[0]
    assert block._forward_hooks
    assert not hooks.has_user_hook(block)
    for register in block.register_forward_hook, block.register_forward_pre_hook:
        with register(do_nothing):
            assert hooks.has_user_hook(block)
            assert not hooks.has_user_hook(model)
    assert not has_global_hook()
    with nn.modules.module.register_module_forward_hook(do_nothing):
        assert has_global_hook()


def test_gradient_checkpointing_leaves_graphs_to_steps_without_gradients():
    from glowplug.hf.graph_scope import GraphScope

    model = gp.hf.convert(tiny("llama"))
    assert GraphScope(model, model.model, model.model.forward).allows(with_head=True)
    model.gradient_checkpointing_enable()
    scope = GraphScope(model, model.model, model.model.forward)
    assert not scope.allows(with_head=False)
    with torch.no_grad():
        assert scope.allows(with_head=True)


CHANGES = {
    "hook": lambda module: module.register_forward_hook(do_nothing),
    "pre-hook": lambda module: module.register_forward_pre_hook(do_nothing),
    "forward": lambda module: setattr(module, "forward", do_nothing),
    "new child": lambda module: module.add_module("extra", nn.Identity()),
    "new parameter": lambda module: module.register_parameter("extra", nn.Parameter()),
}


def test_a_watch_sees_each_change_at_each_depth():
    for path in "", "model", "model.rotary_emb", "model.layers.1", "model.layers.1.mlp.up_proj":
        model = gp.hf.convert(tiny("llama"))
        for name, change in CHANGES.items():
            module = model.get_submodule(path)
            vars(module).pop("extra", None)
            module._modules.pop("extra", None)
            watch = watches.ModuleWatch(model)
            module.unrelated = name
            assert not watch.changed()
            change(module)
            assert watch.changed(), (path, name)


def test_a_watch_sees_replacements_and_removals():
    model = tiny("llama")
    block = model.model.layers[0]
    handle = block.register_forward_hook(do_nothing)
    for change in (
        handle.remove,
        lambda: setattr(model.model.norm, "weight", nn.Parameter(model.model.norm.weight.clone())),
        lambda: setattr(block, "mlp", nn.Identity()),
        lambda: setattr(model, "lm_head", nn.Identity()),
        lambda: model.model.layers.pop(1),
    ):
        watch = watches.ModuleWatch(model)
        change()
        assert watch.changed()


def test_a_watch_does_not_keep_its_model_alive():
    model = gp.hf.convert(tiny("llama"))
    model.model.forward.watches = watches.ModuleWatch(model), watches.ModuleWatch(model.model)
    weight = weakref.ref(model.model.norm.weight)
    with garbage_collection_paused():
        del model
        assert weight() is None
