import copy
import io
import itertools
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.blocks import chunk_modules, offload_blocks, regionally_compile, restore_blocks
from tests.blocks.support import WIDTH, Block, Model, packed, rows
from tests.support import ALL_FORMATS
from tests.weights import support as reloading


class Timeline(TorchDispatchMode):
    """Stands in for streams and events, and notes which earlier steps each step has waited for.

    steps: (kind, block, storage, the steps that it follows). A block's `mlp.bias` is its number.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.steps, self.host_has_seen = [], set()
        self.stream = compute = set()
        timeline = self

        class Event:
            after = frozenset()

            def record(self, stream):
                self.after = frozenset(stream)

            def wait(self, stream):
                stream |= self.after

            def synchronize(self):
                timeline.host_has_seen |= self.after

        @contextmanager
        def on(stream):
            self.stream = stream
            yield
            self.stream = compute

        current = {"current_stream": lambda device=None: self.stream}
        for name, fake in ({"Stream": set, "Event": Event, "stream": on} | current).items():
            monkeypatch.setattr(torch.cpu, name, fake)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        kind = {torch.ops.aten.copy_.default: "copy", torch.ops.aten.addmm.default: "run"}
        if function in kind and args[0].shape == (5,):
            step = kind[function], int(args[0][0]), args[0].untyped_storage().data_ptr()
            self.steps.append((*step, frozenset(self.stream)))
            self.stream.add(len(self.steps) - 1)
        return result


def numbered(count):
    model = Model(count, lambda: nn.Sequential(nn.Linear(5, 5))).requires_grad_(False)
    for number, block in enumerate(model.blocks):
        block[0].bias.fill_(number)
    return model


@pytest.mark.parametrize(
    ("slots", "schedule"),
    [
        (1, "c0 r0 c1 r1 c2 r2 c3 r3 c4 r4"),
        (2, "c0 c1 r0 c2 r1 c3 r2 c4 r3 r4"),
        (3, "c0 c1 c2 r0 c3 r1 c4 r2 r3 r4"),
        (9, "c0 c1 c2 c3 c4 r0 r1 r2 r3 r4"),
    ],
)
def test_the_slot_schedule(monkeypatch, slots, schedule):
    timeline = Timeline(monkeypatch)
    model = offload_blocks(numbered(5), "cpu", block_attrs="blocks", slots=slots)
    with timeline:
        model(model(torch.ones(1, 5)))
    steps = timeline.steps
    assert [f"{kind[0]}{block}" for kind, block, *_ in steps] == schedule.split() * 2
    assert len({storage for _, _, storage, _ in steps}) == min(slots, 5)
    for (at, first), (_, second) in itertools.combinations(enumerate(steps), 2):
        if first[2] == second[2]:
            assert at in second[3], "two steps on one slot may overlap"
    assert {at for at, step in enumerate(steps) if step[0] == "copy"} <= timeline.host_has_seen
    first_pass = {(kind, block): at for at, (kind, block, *_) in enumerate(steps[:10])}
    for block in range(4):
        run, copied = first_pass["run", block], first_pass["copy", block + 1]
        overlap = run not in steps[copied][3] and copied not in steps[run][3]
        assert overlap == (slots > 1)


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_blocks_of_any_size_in_any_order_with_writes_between(slots):
    widths = [8, 40, 8, 24, 8]
    plain = Model(0)
    plain.blocks.extend(map(Block, widths))
    model = offload_blocks(copy.deepcopy(plain), "cpu", slots=slots)
    with torch.inference_mode():
        for index, written in torch.randint(5, (60, 2)).tolist():
            for each in model, plain:
                each.blocks[written].mlp.bias.add_(0.25)
            x = torch.randn(2, widths[index])
            assert torch.equal(model.blocks[index](x), plain.blocks[index](x))


def test_a_write_that_leaves_no_trace_is_seen_by_the_next_pass():
    plain, x = Model(2), torch.randn(2, 8)
    model = offload_blocks(copy.deepcopy(plain), "cpu")
    for run in model, model.blocks[0]:
        run(x)
        for parameter in (*model.parameters(), *plain.parameters()):
            parameter.data += 0.5
        assert torch.equal(model(x), plain(x))


@pytest.mark.parametrize("form", ALL_FORMATS)
def test_packed_layers_save_and_load_through_the_host_copy(form):
    plain, other, x = packed(form), packed(form), rows(3)
    model = offload_blocks(copy.deepcopy(plain), "cpu")
    places = reloading.addresses(model)
    assert torch.equal(model(x), plain(x))
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for load, source in (model.load_state_dict, other), (gp.WeightManager(model).reload, plain):
        # This leaves the old weights of block 1 in a slot.
        model.blocks[0](x)
        load(source.state_dict())
        assert torch.equal(model.blocks[1](x), source.blocks[1](x))
        assert torch.equal(model(x), source(x))
    assert reloading.addresses(model) == places


def test_new_storage_of_another_size_is_followed():
    model, wider, other, x = packed("nvfp4"), packed("bf16"), packed("bf16"), rows(3)
    offload_blocks(model, "cpu")(x)
    tensors = {}
    for name, layer in packed("fp8_channel").named_modules():
        if isinstance(layer, gp.Linear):
            tensors |= reloading.export(name, layer.unpack()["weight"])
    plain = restore_blocks(copy.deepcopy(model))
    for each in model, plain:
        assert gp.WeightManager(each).reload(tensors, partial=True, replace=True).replaced == 3
    assert torch.equal(model(x), plain(x))
    offload_blocks(wider, "cpu")(x)
    wider.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(wider(x), other(x))


def test_layers_select_and_pack_for_the_compute_device():
    model, other = packed(), packed()
    with gp.offline("sm90"):
        there = copy.deepcopy(model).to("meta")
        offload_blocks(model, "meta")
        layer = model.blocks[1].mlp
        for load in (
            lambda state: model.blocks.load_state_dict(state),
            lambda state: model.blocks.load_state_dict(state, assign=True),
            gp.WeightManager(model.blocks).reload,
        ):
            state = packed().blocks.state_dict()
            load(state)
            assert_close(model.blocks.state_dict(), state, rtol=0, atol=0)
        assert (layer.backend, layer.device.type, model.scale.is_meta) == ("triton", "meta", True)
        assert copy.deepcopy(model).blocks[1].mlp.device.type == "meta"
        shapes = ({n: t.shape for n, t in m.named_buffers()} for m in (model, there, other))
        assert next(shapes) == next(shapes) != next(shapes)
        assert all(tensor.is_cpu for tensor in (*model.buffers(), *model.blocks.parameters()))
    assert model(rows(2, "meta")).is_meta
    assert_close(model.blocks.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(ValueError, match="are lost"):
        restore_blocks(model)


@pytest.mark.full
def test_an_offloaded_model_compiles_nothing_after_warmup():
    with gp.offline("sm90"):
        model = offload_blocks(packed("fp8_block", 2), "meta")
        assert gp.warm_up(model, max_tokens=4).binaries
        with gp.freeze():
            assert model(rows(3, "meta")).shape == (3, WIDTH)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_all_tools_in_any_order_give_the_plain_output(order):
    plain, x = packed(), rows(4)
    model = copy.deepcopy(plain)
    tools = [
        lambda: offload_blocks(model, "cpu"),
        lambda: regionally_compile(model, backend="aot_eager", fullgraph=True, example_inputs=x),
        lambda: chunk_modules(model, "blocks.*", 2),
    ]
    for index in order:
        tools[index]()
    gp.warm_up(model)
    with torch.no_grad(), gp.freeze():
        expected = torch.cat([plain(half) for half in x.split(2)])
        assert torch.equal(model(x), expected)
        assert torch.equal(restore_blocks(model)(x), expected)
    assert_close(expected, plain(x), atol=0.05, rtol=0.02)


@pytest.mark.full
@torch.no_grad()
def test_inductor_compiles_nothing_after_warmup_at_any_token_count():
    torch.compiler.reset()
    plain = packed(activations="a16")
    model = chunk_modules(offload_blocks(copy.deepcopy(plain), "cpu"), "blocks.*", 12)
    gp.warm_up(regionally_compile(model, fullgraph=True, example_inputs=rows), max_tokens=30)
    with gp.freeze():
        for x in map(rows, range(1, 31)):
            assert_close(model(x), plain(x), atol=0.05, rtol=0.02)


def test_a_block_is_fetched_once_for_all_its_chunks(monkeypatch):
    timeline = Timeline(monkeypatch)
    model = chunk_modules(offload_blocks(numbered(2), "cpu", block_attrs="blocks"), "blocks.*")
    with timeline:
        model(torch.ones(2, 5))
    assert [f"{k[0]}{b}" for k, b, *_ in timeline.steps] == ["c0", "c1", "r0", "r0", "r1", "r1"]


def test_an_offloaded_model_within_torch_compile(backend):
    plain, x = Model(4), torch.randn(2, 8)
    model = torch.compile(offload_blocks(copy.deepcopy(plain), "cpu"), backend=backend)
    with torch.no_grad():
        assert torch.equal(model(x), plain(x))
    assert backend.runs >= 4


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x), self.mlp.bias[:4]


def test_ties_buffers_and_returned_weights_keep_their_meaning():
    plain, x = Model(3, Stateful), torch.randn(2, 8)
    plain.blocks[2].mlp.weight = plain.blocks[0].mlp.weight
    plain.head = plain.blocks[1].norm
    model = offload_blocks(copy.deepcopy(plain), "cpu", slots=1)
    assert_close(*([block(x) for block in m.blocks] for m in (model, plain)), rtol=0, atol=0)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    away = offload_blocks(plain, "meta")
    moved = {name for name, tensor in away.blocks.state_dict().items() if tensor.is_meta}
    shared = {"0.mlp.weight", "2.mlp.weight", "1.norm.weight", "1.norm.bias"}
    assert moved == shared | {"0.calls", "1.calls", "2.calls"}


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_puts_the_host_copy_back(error):
    model, x = offload_blocks(Model(), "cpu"), torch.randn(2, 8)
    expected, parameters = model(x), list(map(id, model.parameters()))

    def fail(*_):
        raise error

    with model.blocks[1].mlp.register_forward_hook(fail), pytest.raises(error):
        model(x)
    assert list(map(id, model.parameters())) == parameters
    assert torch.equal(model(x), expected)


def test_copies_and_undoing():
    with torch.inference_mode():
        plain, other, x = packed(), packed(), rows(2)
        model = offload_blocks(copy.deepcopy(plain), "cpu")
        model(x)
    torch.save(model, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for twin in copy.deepcopy(model), loaded:
        twin.load_state_dict(other.state_dict())
        assert torch.equal(twin(x), other(x))
    assert torch.equal(model(x), plain(x))
    assert restore_blocks(model) is model
    for ours, theirs in zip(model.modules(), plain.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
    assert torch.equal(model(x), plain(x))
    assert offload_blocks(model.half(), "cpu")(x.half()).dtype == torch.float16


def test_what_cannot_be_combined_with_offload_is_refused():
    model, x = offload_blocks(Model(), "cpu"), torch.randn(2, 8)
    expected = model(x)
    with pytest.raises(RuntimeError, match="no backward pass"):
        expected.sum().backward()
    for attempt, message in (
        (model.double, "cannot be moved or cast"),
        (model.blocks[0].mlp.double, "cannot be moved or cast"),
        (lambda: offload_blocks(model, "cpu"), "offloaded already"),
        (lambda: regionally_compile(model, backend="cudagraphs"), "with CUDA graphs"),
        (lambda: restore_blocks(model.blocks), "has not been applied"),
    ):
        with pytest.raises(ValueError, match=message):
            attempt()
    hook = model.blocks[0].mlp.register_forward_hook(lambda *_: model.blocks[1](x))
    with hook, pytest.raises(RuntimeError, match="cannot call another"):
        model(x)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (Model, {"slots": 0}, ValueError, "slots must be between 1"),
        (Model, {"pin_memory": 1}, TypeError, "pin_memory must be true or false"),
        (Model, {"device": "cuda:99"}, ValueError, "there is no cuda:99"),
        (Model, {"device": "gpu"}, ValueError, "unknown device"),
        (Block, {}, ValueError, "there are no blocks"),
        (lambda: Model().to("meta"), {}, ValueError, "load the model on the CPU first"),
        (lambda: Model(2, nn.ReLU), {"block_attrs": "blocks"}, ValueError, "no weights of their"),
        (lambda: regionally_compile(Model(), backend="cudagraphs"), {}, ValueError, "CUDA graphs"),
    ],
)
def test_bad_input_changes_nothing(make, options, error, message):
    model = make()
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises(error, match=message):
        offload_blocks(model, **{"device": "cpu"} | options)
    assert [set(vars(module)) for module in model.modules()] == before


def test_running_out_of_memory_for_the_slots_undoes_everything(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    model, x = packed(), rows(2)
    expected = model(x)
    monkeypatch.setattr(torch.cpu, "Event", fail)
    with gp.offline("sm90"), pytest.raises(torch.OutOfMemoryError):
        offload_blocks(model, "meta")
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_a_parameter_that_a_call_writes_to_keeps_its_new_value(compiler):
    class Counting(Block):
        def forward(self, x):
            self.mlp.bias += 1
            return super().forward(x)

    model, x = Model(3, Counting), torch.randn(2, 8)
    plain = copy.deepcopy(model)
    offload_blocks(model, "cpu")
    if compiler:
        regionally_compile(model, backend=compiler)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_close(model(x), plain(x))
    assert_close(model.state_dict(), plain.state_dict())


def test_gradients_stay_on_the_host_with_their_weights():
    model = Model()
    model(torch.randn(2, 8)).sum().backward()
    offload_blocks(model, "meta")
    assert all(parameter.grad.is_cpu for parameter in model.blocks.parameters())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_may_lie_beside_the_blocks_and_is_refused_as_one():
    model, x = Model(), torch.randn(3, 8)
    model.heads, expected = nn.ModuleList([Block(), torch.jit.script(nn.Linear(8, 8))]), model(x)
    for tool in (
        lambda: chunk_modules(model, "heads.*"),
        lambda: offload_blocks(model, "cpu", block_attrs="heads"),
        lambda: regionally_compile(model, block_attrs="heads"),
    ):
        with pytest.raises(TypeError, match="TorchScript"):
            tool()
        assert "forward" not in vars(model.heads[0])
    assert_close(offload_blocks(chunk_modules(model, "blocks.*"), "cpu")(x), expected)
