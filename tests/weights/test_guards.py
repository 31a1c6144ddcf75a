"""What keeps a reload from leaving wrong or mixed weights in silence."""

import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.weights.observing import observing_writes
from tests.weights.support import Checkpoint, Model, contents, differing, inputs, stream
from tests.weights.test_scaling import count_lines


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.nan, "1.weight holds NaN or infinity"),
        (-torch.inf, "1.weight holds NaN or infinity"),
        (-70000.0, "1.weight holds a value of magnitude 70000, which overflows float16"),
    ],
)
def test_a_plain_tensor_must_be_finite_in_the_models_dtype(value, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).half()
    before = contents(model)
    source = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).state_dict()
    source["1.weight"][2, 1] = value
    with pytest.raises(ValueError, match=message):
        gp.WeightManager(model).reload(source)
    assert not differing(model, before)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 4), (2, 3, 4, 5)])
def test_a_plain_tensor_of_any_shape_is_checked(shape):
    model = nn.ParameterDict({"a": torch.zeros(shape, dtype=torch.float16)})
    manager = gp.WeightManager(model)
    # The largest float16 is 65504. Numbers below 65520 round down to it.
    manager.reload({"a": torch.full(shape, 65519.0)})
    with pytest.raises(ValueError, match="magnitude 65520, which overflows float16"):
        manager.reload({"a": torch.full(shape, 65520.0)})
    assert (model["a"] == 65504).all()


def test_a_mask_may_hold_infinity_but_not_nan():
    model = nn.Module()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    gp.WeightManager(model).reload({"mask": torch.tensor([-torch.inf, 0])})
    with pytest.raises(ValueError, match="mask holds NaN or infinity"):
        gp.WeightManager(model).reload({"mask": torch.tensor([torch.nan, -torch.inf])})
    assert model.mask.tolist() == [-torch.inf, 0]


def test_a_generator_may_change_its_parameters_once_it_has_given_them():
    trainer, model = nn.Linear(4, 4), nn.Linear(4, 4)
    merged = trainer.weight.detach() + 1

    def while_merged():
        trainer.weight.data += 1
        yield from trainer.named_parameters()
        trainer.weight.data -= 1

    gp.WeightManager(model).reload(while_merged())
    assert torch.equal(model.weight, merged)


def test_a_stream_in_inference_mode_may_refill_its_buffer():
    model = nn.ParameterDict({"a": torch.zeros(2), "b": torch.zeros(2)})
    with torch.inference_mode(), gp.WeightManager(model).updating() as update:
        buffer = torch.empty(2)
        update.add((name, buffer.fill_(value)) for name, value in (("a", 1), ("b", 2)))
    assert (model["a"].tolist(), model["b"].tolist()) == ([1, 1], [2, 2])


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_reload_is_refused_while_another_thread_is_in_forward(is_stream):
    model, arguments = Model(Checkpoint("fp8_block")), inputs()
    expected, new = model(*arguments), Checkpoint("fp8_block").tensors()
    is_halfway, may_go_on = threading.Event(), threading.Event()

    def pause(*_):
        is_halfway.set()
        assert may_go_on.wait(60)

    def reload(target):
        if not is_stream:
            return gp.WeightManager(target).reload(new)
        with gp.WeightManager(target).updating() as update:
            return update.add(new)

    model.experts.register_forward_pre_hook(pause)
    with ThreadPoolExecutor(1, "sampler") as pool:
        running = pool.submit(model, *arguments)
        assert is_halfway.wait(60)
        try:
            with pytest.raises(RuntimeError, match="the thread 'sampler_0' is running the model"):
                reload(model)
            reload(Model(Checkpoint("fp8_block")))
        finally:
            may_go_on.set()
        assert torch.equal(running.result(), expected)
    reload(model)


def test_a_call_that_starts_during_a_reload_is_refused():
    model, arguments, errors = Model(Checkpoint("fp8_block")), inputs(), []

    def call_from_another_thread(_):
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(model, *arguments).exception())
            errors.append(pool.submit(model.attn.qkv_proj, arguments[0]).exception())

    with observing_writes(call_from_another_thread):
        gp.WeightManager(model).reload(Checkpoint("fp8_block").tensors())
    assert [type(error) for error in errors] == [gp.ReloadError] * 8
    model(*arguments)


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_source_and_the_model_are_freed_without_the_collector(is_stream):
    model, source = Model(Checkpoint("nvfp4")), Checkpoint("nvfp4").dense
    references = [weakref.ref(each) for each in (model, *source.values())]
    with garbage_collection_paused():
        if is_stream:
            stream(gp.WeightManager(model), source, random.Random(0))
        else:
            gp.WeightManager(model).reload(source)
        del model, source
        assert [each() for each in references] == [None] * len(references)


def test_the_work_of_a_manager_does_not_grow_with_other_models():
    checkpoint = Checkpoint("bf16")
    model = Model(checkpoint)

    def reload(target):
        return gp.WeightManager(target).reload(checkpoint.dense).version

    reload(model)
    reload(Model(checkpoint))
    alone = count_lines(reload, model)
    others = [Model(checkpoint) for _ in range(9)]
    assert [reload(other) for other in others] == [1] * 9
    assert count_lines(reload, model) == alone
    assert gp.WeightManager(model).version == 3


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_model_can_be_reloaded():
    model, trainer = torch.jit.script(nn.Linear(2, 2)), nn.Linear(2, 2)
    gp.WeightManager(model).reload(trainer.state_dict())
    assert torch.equal(model(torch.ones(2)), trainer(torch.ones(2)))
