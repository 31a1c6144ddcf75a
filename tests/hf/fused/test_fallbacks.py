"""What keeps a block, or a whole step, from running fused."""

import copy
import functools
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import glowplug as gp
from tests.hf.fused.support import BLOCKS, fused_and_unfused, prefill_and_decode, stock_model
from tests.hf.support import error, padded, tiny
from tests.support import assert_rows_close

pytestmark = pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")
MIDDLE = "model.layers.1"


def blocks_that_ran(model, block_calls):
    """Return the indices of the blocks that have run fused, and forget the calls."""
    layers = [getattr(block.self_attn, "paged", None) for block in model.model.layers]
    indices = sorted({layers.index(layer) for layer in block_calls})
    block_calls.clear()
    return indices


# Changes to a model. Each is a context, which undoes it.


def hook_on(path):
    @contextmanager
    def change(model):
        def shift(module, arguments, output):
            return (output[0] + 1, *output[1:]) if isinstance(output, tuple) else output + 1

        with model.get_submodule(path).register_forward_hook(shift):
            yield

    return change


@contextmanager
def pre_hook_on_the_block(model):
    block = model.get_submodule(MIDDLE)
    with block.register_forward_pre_hook(lambda module, arguments: arguments[0] + 1):
        yield


def setting(path, name, make_value):
    @contextmanager
    def change(model):
        module = model.get_submodule(path)
        original = getattr(module, name)
        setattr(module, name, make_value(original))
        try:
            yield
        finally:
            setattr(module, name, original)

    return change


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * 2)


def as_subclass(module):
    twin = copy.deepcopy(module)
    twin.__class__ = type("Doubled", (type(module),), {"forward": doubled(type(module).forward)})
    return twin


def adapted(layer):
    return nn.Sequential(layer, nn.Tanh())


# A case, a change to its middle block, and a part of the reason that the report then gives.
BLOCK_CHANGES = {
    "block hook": ("qwen3", hook_on(MIDDLE), "the block has a hook"),
    "pre-hook": ("qwen3", pre_hook_on_the_block, "the block has a hook"),
    "attention hook": ("gemma3", hook_on(f"{MIDDLE}.self_attn"), "self_attn has a hook"),
    "norm hook": ("qwen3", hook_on(f"{MIDDLE}.self_attn.k_norm"), "k_norm has a hook"),
    "layer hook": ("granite", hook_on(f"{MIDDLE}.mlp.up_proj"), "mlp.up_proj has a hook"),
    "experts hook": ("gpt_oss", hook_on(f"{MIDDLE}.mlp.experts"), "mlp.experts has a hook"),
    "forward": ("llama", setting(f"{MIDDLE}.mlp", "forward", doubled), "forward of mlp has been"),
    "subclass": ("llama", setting(MIDDLE, "input_layernorm", as_subclass), "Doubled, not a"),
    "adapter": ("llama", setting(f"{MIDDLE}.self_attn", "v_proj", adapted), "Sequential, not a"),
    "activation": (
        "llama",
        setting(f"{MIDDLE}.mlp", "act_fn", lambda _: nn.ReLU()),
        "ReLU, which is no known activation",
    ),
    "epsilon": (
        "llama",
        setting(f"{MIDDLE}.input_layernorm", "variance_epsilon", lambda _: 5.0),
        "the epsilon of input_layernorm is 5.0",
    ),
    "multiplier": (
        "granite",
        setting(MIDDLE, "residual_multiplier", lambda _: 0.9),
        "the residual multiplier is 0.9, but the config gives 0.4",
    ),
    "routing weights": (
        "qwen3_moe",
        setting(f"{MIDDLE}.mlp.gate", "norm_topk_prob", lambda _: True),
        "norm_topk_prob is True",
    ),
    "rope": (
        "smollm3",
        setting(f"{MIDDLE}.self_attn", "use_rope", lambda _: 0),
        "the kind of RoPE is 'none'",
    ),
}


def three_blocks(case):
    changes = {"num_hidden_layers": 3}
    if case == "gemma3":
        changes["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    if case == "smollm3":
        changes["no_rope_layers"] = [0, 1, 1]
    return fused_and_unfused(stock_model(case, **changes))


@pytest.mark.parametrize("name", BLOCK_CHANGES)
def test_a_changed_block_runs_unfused_until_the_change_is_undone(name, block_calls):
    case, change, reason = BLOCK_CHANGES[name]
    model, unfused = three_blocks(case)
    unchanged = prefill_and_decode(model, steps=1)
    block_calls.clear()

    with change(model), change(unfused):
        found = prefill_and_decode(model, steps=1)
        assert blocks_that_ran(model, block_calls) == [0, 2]
        assert list(model.glowplug_report.unfused) == [MIDDLE]
        assert reason in model.glowplug_report.unfused[MIDDLE]
        assert_rows_close(found, prefill_and_decode(unfused, steps=1), 1e-4)
        assert error(found, unchanged) > 1e-3

    assert model.glowplug_report.unfused == {}
    assert torch.equal(prefill_and_decode(model, steps=1), unchanged)
    assert blocks_that_ran(model, block_calls) == [0, 1, 2]


def on_class(path, make_value):
    @contextmanager
    def change(model):
        cls = type(model.get_submodule(path))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cls, "forward", make_value(cls.forward))
            yield

    return change


def passing_through(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@contextmanager
def without_rope(model):
    with pytest.MonkeyPatch.context() as patch:
        module = sys.modules[type(model).__module__]
        patch.setattr(module, "apply_rotary_pos_emb", lambda q, k, *angles: (q, k))
        yield


@contextmanager
def global_hook(model):
    with nn.modules.module.register_module_forward_hook(lambda *arguments: None):
        yield


@contextmanager
def training(model):
    model.train()
    yield
    model.eval()


MODEL_CHANGES = {
    "norm class": (on_class("model.norm", doubled), "LlamaRMSNorm.forward has been replaced"),
    "decoder class": (on_class("model", passing_through), "LlamaModel.forward has been replaced"),
    "rope function": (without_rope, "apply_rotary_pos_emb has been replaced"),
    "rotary hook": (hook_on("model.rotary_emb"), "rotary_emb has a hook"),
    "rotary forward": (
        setting("model.rotary_emb", "forward", passing_through),
        "the forward of rotary_emb has been replaced",
    ),
    "global hook": (global_hook, "a hook is registered for all modules"),
    "training": (training, "training mode"),
    "fewer blocks": (setting("model", "layers", lambda layers: layers[:1]), "number of blocks"),
}


@pytest.mark.parametrize("name", MODEL_CHANGES)
def test_a_change_to_the_whole_model_unfuses_all_blocks(name, block_calls):
    change, reason = MODEL_CHANGES[name]
    (model, unfused), batch = fused_and_unfused(stock_model("llama")), padded(4, 2)
    model(**batch)
    block_calls.clear()

    with change(unfused):
        expected = unfused(**batch).logits
    with change(model):
        assert torch.equal(model(**batch).logits, expected)
        assert not block_calls
        assert model.glowplug_report.fused == []
        assert all(reason in model.glowplug_report.unfused[path] for path in BLOCKS)

    model(**batch)
    assert blocks_that_ran(model, block_calls) == [0, 1]


@pytest.mark.parametrize(
    "change",
    [
        hook_on("model.embed_tokens"),
        hook_on("model.norm"),
        setting("model", "norm", as_subclass),
        setting("model.norm", "variance_epsilon", lambda _: 5.0),
    ],
    ids=["embedding hook", "final norm hook", "final norm class", "final norm epsilon"],
)
def test_the_modules_around_the_blocks_may_change(change, block_calls):
    model, unfused = fused_and_unfused(stock_model("llama"))
    unchanged = prefill_and_decode(model, steps=1)
    block_calls.clear()
    with change(model), change(unfused):
        found = prefill_and_decode(model, steps=1)
        assert_rows_close(found, prefill_and_decode(unfused, steps=1), 1e-4)
    assert error(found, unchanged) > 1e-3
    assert blocks_that_ran(model, block_calls) == [0, 1]


def test_a_hooked_block_gets_the_arguments_that_transformers_gives_it(block_calls):
    seen, batch = [], padded(4, 2)
    for model in fused_and_unfused(stock_model("llama")):
        model.model.layers[1].register_forward_pre_hook(
            lambda module, args, kwargs: seen.append((args, kwargs)), with_kwargs=True
        )
        model(**batch)
    ((hidden,), found), ((expected_hidden,), expected) = seen
    is_token = batch["attention_mask"].bool()
    assert_rows_close(hidden[is_token], expected_hidden[is_token], 1e-4)
    del found["glowplug_step"], expected["glowplug_step"]
    torch.testing.assert_close(found, expected)
    assert len(block_calls) == 1


@pytest.mark.parametrize("option", ["hidden_states", "router_logits"])
@pytest.mark.parametrize("in_config", [False, True])
def test_extra_outputs_come_from_transformers_forward(option, in_config, block_calls):
    stock, ids = stock_model("mixtral"), torch.randint(2, 96, (1, 5))
    model = gp.hf.convert(copy.deepcopy(stock))
    options = {f"output_{option}": True}
    expected = stock(ids, **options)[option]
    if in_config:
        setattr(model.config, f"output_{option}", True)
    found = model(ids, **({} if in_config else options))[option]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not block_calls

    # The hooks with which transformers has collected them stay, and do not count.
    assert model.model.layers[0]._forward_hooks
    model(ids, **{f"output_{option}": False})
    assert len(block_calls) == 2


def test_an_unknown_argument_goes_to_transformers_forward(block_calls):
    model, ids = gp.hf.convert(stock_model("llama")), torch.randint(2, 96, (1, 5))
    model(ids, a_new_option=3)
    assert not block_calls
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        model(ids, inputs_embeds=torch.randn(1, 5, 64))


def test_a_batch_of_only_padding_runs(block_calls):
    model, ids = gp.hf.convert(stock_model("llama")), torch.zeros(2, 3, dtype=torch.long)
    assert model(ids, attention_mask=torch.zeros_like(ids)).logits.isfinite().all()


def test_gradients_reach_what_they_reach_unfused(block_calls):
    model, unfused = fused_and_unfused(stock_model("llama"))
    ids = torch.randint(2, 96, (1, 5))
    for each in model, unfused:
        each.model.norm.requires_grad_(True)
        each(ids, labels=ids).loss.backward()
    assert torch.equal(model.model.norm.weight.grad, unfused.model.norm.weight.grad)
    model.requires_grad_(False)
    assert model(inputs_embeds=torch.randn(1, 5, 64, requires_grad=True)).logits.requires_grad
    assert not block_calls

    with torch.no_grad():
        model.requires_grad_(True)(ids)
    assert len(block_calls) == 2


@pytest.mark.parametrize(
    ("path", "name", "value", "message"),
    [("self_attn", "scaling", 3.0, "scaling=3.0"), ("mlp.gate", "top_k", 3, "topk_ids")],
)
def test_a_change_that_the_layers_refuse_is_not_ignored(path, name, value, message, block_calls):
    model = gp.hf.convert(stock_model("mixtral"))
    setattr(model.get_submodule(f"{MIDDLE}.{path}"), name, value)
    with pytest.raises(ValueError, match=message):
        model(**padded(3))
    assert name in model.glowplug_report.unfused[MIDDLE]


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("olmo2", {}, "Olmo2Model are not known"),
        ("llama", {"hidden_act": "relu"}, "lack the activation relu"),
    ],
)
def test_a_block_that_is_not_known_runs_unfused(model_type, changes, reason, block_calls):
    stock = tiny(model_type, **changes)
    model = gp.hf.convert(copy.deepcopy(stock))
    assert all(reason in model.glowplug_report.unfused[path] for path in BLOCKS)
    assert_rows_close(prefill_and_decode(model), prefill_and_decode(stock), 1e-4)
    assert not block_calls


def test_the_torch_back_end_runs_transformers_blocks():
    model, unfused = fused_and_unfused(stock_model("llama"), backend="torch")
    assert all(model.glowplug_report.unfused[path].startswith("torch: ") for path in BLOCKS)
    assert torch.equal(prefill_and_decode(model), prefill_and_decode(unfused))


def test_an_offloaded_block_is_fused_again_once_it_is_restored(block_calls):
    model = gp.hf.convert(stock_model("llama"))
    expected = prefill_and_decode(model)
    block_calls.clear()
    gp.blocks.offload_blocks(model, "cpu")
    assert model.glowplug_report.unfused == dict.fromkeys(BLOCKS, "the block is offloaded")
    assert_rows_close(prefill_and_decode(model), expected, 1e-4)
    assert not block_calls
    gp.blocks.restore_blocks(model)
    assert torch.equal(prefill_and_decode(model), expected)
    assert blocks_that_ran(model, block_calls) == [0, 1]


def test_a_block_with_a_chunked_module_runs_unfused(block_calls):
    model = gp.hf.convert(stock_model("llama"))
    expected = prefill_and_decode(model)
    block_calls.clear()
    gp.blocks.chunk_modules(model, f"{MIDDLE}.mlp")
    assert model.glowplug_report.unfused == {MIDDLE: "mlp is chunked"}
    assert_rows_close(prefill_and_decode(model), expected, 1e-4)
    assert blocks_that_ran(model, block_calls) == [0]


@pytest.mark.parametrize(
    "scope", ["model", "blocks", pytest.param("one block", marks=pytest.mark.full)]
)
def test_compiled_code_is_what_runs(scope, block_calls):
    model, ids = gp.hf.convert(stock_model("llama")), torch.randint(2, 96, (1, 5))
    expected, graphs = model(ids).logits, []
    block_calls.clear()

    def backend(graph, example_inputs):
        graphs.append(str(graph.graph))
        return graph

    torch.compiler.reset()
    if scope == "model":
        model.compile(backend=backend)
    elif scope == "blocks":
        gp.blocks.regionally_compile(model, backend=backend)
    else:
        model.model.layers[1].compile(backend=backend)
    assert error(model(ids).logits, expected) < 1e-4
    assert any("glowplug.linear" in graph for graph in graphs)
    assert blocks_that_ran(model, block_calls) == ([0] if scope == "one block" else [])
    if scope != "model":
        assert model.glowplug_report.unfused[MIDDLE] == "the block is compiled"
