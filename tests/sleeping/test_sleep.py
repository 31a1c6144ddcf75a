"""`sleep` and `wake` on models that are built by hand."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.blocks.forward import BlockForward
from glowplug.sleeping import saved_storage
from glowplug.sleeping.places import Place
from glowplug.weights.failure import set_reload_error, staying_awake
from tests.cache.starts import Start
from tests.sleeping.support import growth
from tests.support import BF16, experts, routing
from tests.weights.support import Checkpoint, Model, contents, differing, inputs


class Tied(nn.Module):
    """A tied head, a view of it, and two tensors that no checkpoint holds."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(16, 32, dtype=BF16)
        self.layer = gp.Linear(gp.quantize(torch.randn(32, 32), "fp8_channel"))
        self.head = nn.Linear(32, 16, bias=False, dtype=BF16)
        self.head.weight = self.embedding.weight
        self.row = self.embedding.weight.detach().T[:, 3]
        self.register_buffer("table", torch.randn(32, dtype=BF16), persistent=False)
        self.gain = torch.randn(32, dtype=BF16)

    def forward(self, ids):
        return self.head(self.layer(self.embedding(ids)) * self.gain + self.table + self.row)


IDS = torch.arange(4)


def storages_of(model):
    tensors = (*model.parameters(), *model.buffers())
    return [weakref.ref(tensor.untyped_storage()) for tensor in tensors if tensor.numel()]


@pytest.mark.parametrize("keep_weights", [True, False])
@pytest.mark.parametrize("form", ["nvfp4", "fp8_tensor"])
def test_all_is_freed_and_all_comes_back(form, keep_weights):
    checkpoint = Checkpoint(form)
    model, arguments = Model(checkpoint), inputs()
    # Dense weights bring no input scales and no KV scales.
    gp.WeightManager(model).reload(checkpoint.dense)
    expected, original, storages = model(*arguments).detach(), contents(model), storages_of(model)
    num_bytes = sum(storage().nbytes() for storage in storages)

    report = gp.sleep(model, keep_weights)
    assert [storage() for storage in storages] == [None] * len(storages)
    assert (report.freed_bytes, report.held) == (num_bytes, ())
    assert (
        (report.host_bytes == num_bytes) if keep_weights else (report.host_bytes < num_bytes / 20)
    )
    gp.wake(model)
    if not keep_weights:
        gp.WeightManager(model).reload(checkpoint.dense)
    assert not differing(model, original)
    assert torch.equal(model(*arguments), expected)


def test_an_expert_map_survives_dropping():
    layer = gp.MoE(*experts("fp8_channel", 2, 64, 32), top_k=2, expert_map=[1, -1, 0])
    arguments = torch.randn(5, 64, dtype=BF16), *routing(5, 3, 2)
    expected, state = layer(*arguments), copy.deepcopy(layer.state_dict())
    gp.sleep(layer, keep_weights=False)
    gp.wake(layer)
    gp.WeightManager(layer).reload(state)
    assert torch.equal(layer(*arguments), expected)


@pytest.mark.parametrize("keep_weights", [True, False])
def test_ties_views_and_computed_tensors_come_back(keep_weights):
    model = Tied()
    model.embedding.weight.note = "a library's"
    expected, state = model(IDS).detach(), copy.deepcopy(model.state_dict())
    assert gp.sleep(model, keep_weights).held == ()
    gp.wake(model)
    if not keep_weights:
        gp.WeightManager(model).reload(state)
    weight = model.embedding.weight
    assert model.head.weight is weight
    assert model.row.untyped_storage() is weight.untyped_storage()
    assert (type(weight), weight.requires_grad, weight.note) == (nn.Parameter, True, "a library's")
    assert torch.equal(model(IDS), expected)


@pytest.mark.parametrize("keep_weights", [True, False])
@pytest.mark.parametrize("share", [lambda weight: weight, torch.Tensor.detach])
def test_what_a_trainer_shares_stays_usable_and_shared(share, keep_weights):
    model = Tied()
    theirs = share(model.embedding.weight)
    expected = theirs.detach() + 1
    report = gp.sleep(model, keep_weights)
    assert report.held == ("row", "embedding.weight", "head.weight")
    with torch.no_grad():
        theirs.add_(1)
    # Even the last write of a trainer that is gone must not be lost.
    address = theirs.data_ptr()
    del theirs
    gp.wake(model)
    assert model.embedding.weight.data_ptr() == address
    assert torch.equal(model.head.weight, expected)


def test_a_parameter_in_training_is_left_alone():
    model = Tied()
    model.head(torch.ones(32, dtype=BF16)).sum().backward()
    gp.sleep(model)
    gp.wake(model)
    assert torch.equal(model.head.weight.grad, torch.ones(16, 32, dtype=BF16))


USES = {
    "call": lambda model: model(IDS),
    "forward": lambda model: model.forward(IDS),
    "layer": lambda model: model.layer(torch.ones(1, 32, dtype=BF16)),
    "layer's forward": lambda model: model.layer.forward(torch.ones(1, 32, dtype=BF16)),
    "head": lambda model: model.head.forward(torch.ones(1, 32, dtype=BF16)),
    "unpack": lambda model: model.layer.unpack()["weight"].dequantize(),
    "state_dict": lambda model: model.state_dict(),
    "to": lambda model: model.to(torch.float16),
    "to_same": lambda model: model.to("cpu"),
    "to_empty": lambda model: model.to_empty(device="cpu"),
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
    "data": lambda model: model.head.weight.data,
    "data_ptr": lambda model: model.head.weight.data_ptr(),
    "offload": lambda model: gp.blocks.offload_blocks(model, "cpu", block_attrs=["layer"]),
}


def test_any_use_during_sleep_is_refused_and_does_no_harm():
    model = Tied()
    expected, state = model(IDS).detach(), copy.deepcopy(model.state_dict())
    gp.sleep(model)
    for use in USES.values():
        with pytest.raises(gp.AsleepError):
            use(model)
    with pytest.raises(gp.AsleepError):
        gp.WeightManager(model).reload(state)
    with pytest.raises(gp.AsleepError):
        model.load_state_dict(state)
    with pytest.raises(gp.WarmupError, match="asleep"):
        gp.warm_up(model)
    assert "SleepingTensor([16, 32]" in repr(model.head.weight)
    gp.wake(model)
    assert torch.equal(model(IDS), expected)


def test_dropped_weights_are_missed_until_a_full_reload():
    model = Tied()
    expected, state = model(IDS).detach(), copy.deepcopy(model.state_dict())
    manager = gp.WeightManager(model)
    # The second call drops what the first has kept, and the third cannot bring it back.
    sizes = [gp.sleep(model, keep).host_bytes for keep in (True, False, True)]
    assert sizes[0] > sizes[1] == sizes[2]
    for _ in range(2):
        gp.wake(model)
        for use in "call", "layer", "state_dict":
            with pytest.raises(gp.ReloadError, match="dropped"):
                USES[use](model)
        with pytest.raises(gp.ReloadError, match="dropped"):
            manager.reload({"head.weight": state["head.weight"]}, partial=True)
        gp.sleep(model)
    gp.wake(model)
    manager.reload(state)
    gp.wake(model)
    assert torch.equal(model(IDS), expected)


def test_the_error_of_a_failed_reload_outlasts_sleep():
    model = Tied()
    set_reload_error(model, "a mix")
    gp.sleep(model)
    with pytest.raises(gp.AsleepError):
        model(IDS)
    gp.wake(model)
    with pytest.raises(gp.ReloadError, match="a mix"):
        USES["layer"](model)


def fail_at_call(monkeypatch, owner, name, number, error):
    function, calls = getattr(owner, name), []

    def fail_once(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            raise error
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, fail_once)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_wake_that_fails_halfway_holds_nothing_and_can_be_repeated(
    error, monkeypatch, tensor_bytes
):
    model = Tied()
    expected = model(IDS).detach()
    gp.sleep(model)
    asleep_bytes = tensor_bytes()
    fail_at_call(monkeypatch, saved_storage, "piece_sizes", 4, error)
    with pytest.raises(error) as failure:
        gp.wake(model)
    assert failure.tb is not None
    assert tensor_bytes() == asleep_bytes
    with pytest.raises(gp.AsleepError):
        model(IDS)
    gp.wake(model)
    assert torch.equal(model(IDS), expected)


@pytest.mark.parametrize("keep_weights", [True, False])
@pytest.mark.parametrize("step", ["copy", "swap"])
def test_a_sleep_that_fails_halfway_leaves_the_model_awake(step, keep_weights, monkeypatch):
    model = Tied()
    expected = model(IDS).detach()
    owner, name = (saved_storage, "_host_buffer") if step == "copy" else (Place, "put")
    fail_at_call(monkeypatch, owner, name, 3, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        gp.sleep(model, keep_weights)
    assert torch.equal(model(IDS), expected)


def test_what_cannot_sleep_is_refused_unchanged():
    model = Tied()
    expected = model(IDS).detach()
    for function in gp.sleep, gp.wake:
        with pytest.raises(TypeError, match="must be a torch module, got str"):
            function("model")
    with pytest.raises(TypeError, match="keep_weights"):
        gp.sleep(model, "no")
    with staying_awake(model), pytest.raises(RuntimeError, match="being reloaded"):
        gp.sleep(model)
    assert torch.equal(model(IDS), expected)


@torch.no_grad()
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_offloaded_blocks_give_up_their_slots(device):
    model = Tied()
    expected = model(IDS)
    gp.blocks.offload_blocks(model, device, block_attrs=["layer"])
    x = torch.ones(1, 32, dtype=BF16, device=device)
    model.layer(x)
    streamer = BlockForward.installed_on(model.layer).streamer
    slot = weakref.ref(streamer._slots[0].memory.untyped_storage())
    on_host = weakref.ref(model.layer.weight_values)
    assert gp.sleep(model).held == ()
    assert slot() is None
    with pytest.raises(gp.AsleepError):
        gp.blocks.restore_blocks(model)
    gp.wake(model)
    if device == "cpu":
        assert torch.equal(model(IDS), expected)
    else:
        # Weights that are not on the device stay where they are.
        assert model.layer.weight_values is on_host()
        assert model.layer(x).is_meta


def test_a_tensor_is_copied_in_pieces_that_pinning_would_not_round_up():
    num_bytes = 7 * 2**20 + 6
    assert saved_storage.piece_sizes(num_bytes) == [2**22, 2**21, 2**20, 6]
    model = nn.Module()
    model.register_buffer("values", torch.randn(num_bytes // 2, dtype=BF16))
    expected = model.values.clone()
    assert gp.sleep(model).host_bytes == num_bytes
    gp.wake(model)
    assert torch.equal(model.values, expected)


def test_inference_mode_changes_no_tensor():
    model = Tied()
    with torch.inference_mode():
        model.table = model.table.clone()
        gp.sleep(model)
        gp.wake(model)
    assert (model.table.is_inference(), model.head.weight.is_inference()) == (True, False)


def test_a_sleeping_model_is_freed_when_it_is_deleted(tensor_bytes):
    model = Tied()
    gp.sleep(model)
    assert tensor_bytes() > 0
    reference = weakref.ref(model)
    del model
    assert reference() is None
    assert tensor_bytes() == 0


@pytest.mark.parametrize("keep_weights", [True, False])
def test_a_compiled_model_is_not_compiled_again(keep_weights):
    graphs = []
    inner = Tied().requires_grad_(False)
    model = torch.compile(inner, backend=lambda graph, _: graphs.append(graph) or graph)
    expected, state = model(IDS), copy.deepcopy(inner.state_dict())
    assert gp.sleep(model, keep_weights).held == ()
    with pytest.raises(gp.AsleepError):
        model(IDS)
    gp.wake(model)
    gp.WeightManager(model).reload(state)
    assert torch.equal(model(IDS), expected)
    assert len(graphs) == 1


def growth_of_a_leak():
    leaked = []
    return growth(lambda: leaked.append((torch.zeros(1),)), 2)


def test_the_count_of_what_is_alive_sees_a_leak():
    found = Start(growth_of_a_leak).result()
    assert (found["tensor bytes"], found["Tensor"], found["tuple"]) == (8, 2, 2)


@pytest.mark.full
def test_waking_compiles_nothing_offline():
    checkpoint = Checkpoint("nvfp4")
    model = Model(checkpoint)
    x, cache, ids, scores = inputs("meta")
    with gp.offline("sm90"):
        assert gp.warm_up(model.to("meta"), max_tokens=4).units
        late_compiles = gp.counters()["late_compiles"]
        with gp.freeze(), torch.no_grad():
            for keep_weights in True, False:
                assert gp.sleep(model, keep_weights).freed_bytes > 0
                gp.wake(model)
                gp.WeightManager(model).reload(checkpoint.dense)
                model(x, cache, ids, scores)
        assert model.experts.backend == "triton"
    assert gp.counters()["late_compiles"] == late_compiles


def test_plain_modules_whose_weights_were_dropped_refuse_however_they_are_reached():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(2, 2))), torch.ones(2)
    expected, state = model(x).detach(), copy.deepcopy(model.state_dict())
    gp.sleep(model, keep_weights=False)
    gp.wake(model)
    for use in lambda: model.forward(x), lambda: model[0](x), model.state_dict:
        with pytest.raises(gp.ReloadError, match="dropped"):
            use()
    gp.WeightManager(model).reload(state)
    assert torch.equal(model(x), expected)
    assert model.state_dict().keys() == state.keys()


@pytest.mark.full
def test_a_compiled_model_of_plain_modules_refuses_once_its_weights_were_dropped():
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    compiled = torch.compile(model, backend="eager")
    expected, state = compiled(x).detach(), copy.deepcopy(model.state_dict())
    gp.sleep(compiled, keep_weights=False)
    gp.wake(compiled)
    with pytest.raises(gp.ReloadError, match="dropped"):
        compiled(x)
    gp.WeightManager(model).reload(state)
    assert torch.equal(compiled(x), expected)
    assert not compiled._forward_pre_hooks


def test_a_mask_can_be_reloaded_after_dropping():
    model = nn.Module()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    gp.sleep(model, keep_weights=False)
    gp.wake(model)
    gp.WeightManager(model).reload({"mask": torch.tensor([-torch.inf, 0])})
    assert model.mask.tolist() == [-torch.inf, 0]
