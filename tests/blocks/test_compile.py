import copy
import inspect
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.blocks import chunk_mbs_forward, chunk_modules, regionally_compile
from glowplug.errors import LateCompileWarning
from tests.blocks.support import Block, Graphs, Model


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dynamic", [None, True])
def test_twelve_blocks_at_twelve_token_counts_share_two_graphs(backend, dynamic):
    plain = Model(12)
    model = copy.deepcopy(plain)
    assert regionally_compile(model, backend=backend, dynamic=dynamic, fullgraph=True) is model
    for tokens in range(1, 13):
        x = torch.randn(tokens, 8)
        assert torch.equal(model(x), plain(x))
    assert (len(backend.graphs), backend.runs) == (2, 144)
    assert list(model.state_dict()) == list(plain.state_dict())


def test_the_recompile_limit_warns_and_drops_nothing_to_eager(backend):
    model = regionally_compile(Model(2), backend=backend, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=2):
        with pytest.warns(RuntimeWarning, match="one Block has been recompiled 2 times") as caught:
            [model(torch.randn(tokens, 8)) for tokens in range(1, 5)]
        assert torch._dynamo.config.recompile_limit == 2
    assert (len(backend.graphs), backend.runs, len(caught)) == (4, 8, 1)


@pytest.mark.skipif(
    "recompile_limit" not in inspect.signature(torch.compile).parameters,
    reason="this torch.compile takes no recompile_limit",
)
def test_a_limit_that_is_given_raises(backend):
    model = regionally_compile(Model(2), backend=backend, dynamic=False, recompile_limit=1)
    model(torch.randn(1, 8))
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        model(torch.randn(2, 8))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Block()

    def forward(self, x):
        return self.inner(self.inner(x))


def test_compiling_twice_or_nested_blocks_gives_one_level(backend):
    model, x, unused = Model(3, Outer), torch.randn(2, 8), Graphs()
    expected = model(x)
    regionally_compile(model, backend=unused)
    model._repeated_blocks = ["Block", "Outer"]
    for _ in range(2):
        assert torch.equal(regionally_compile(model, backend=backend, fullgraph=True)(x), expected)
    assert (len(backend.graphs), backend.runs, unused.runs) == (1, 6, 0)


def test_wrapped_blocks_run_one_graph_each(backend):
    model, x, theirs = Model(), torch.randn(2, 8), Graphs()
    expected = model(x)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1] = torch.compile(model.blocks[1], backend=theirs, fullgraph=True)
    wrapper = torch.compile(model, backend="eager")
    assert regionally_compile(wrapper, backend=backend) is wrapper
    assert torch.equal(model(x), expected)
    assert (len(backend.graphs), backend.runs, theirs.runs) == (1, 2, 1)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fully_shard"])
def test_distributed_wrappers_are_seen_through(backend, kind):
    from torch.distributed import HashStore, fsdp

    model, x = Model(), torch.randn(2, 8)
    model.scale = nn.Parameter(torch.ones(1))
    expected = model(x)
    torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        if kind == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        elif kind == "fsdp":
            policy = fsdp.wrap.ModuleWrapPolicy([Block])
            model = fsdp.FullyShardedDataParallel(
                model, auto_wrap_policy=policy, device_id=x.device, use_orig_params=True
            )
        else:
            mesh = torch.distributed.init_device_mesh("cpu", (1,))
            for module in (*model.blocks, model):
                fsdp.fully_shard(module, mesh=mesh)
        assert_close(regionally_compile(model, backend=backend)(x), expected)
    finally:
        torch.distributed.destroy_process_group()
    assert backend.runs == 3


def test_a_copy_runs_its_own_weights(backend):
    model, other, x = regionally_compile(Model(), backend=backend), Model(), torch.randn(2, 8)
    before, twin = model(x), copy.deepcopy(model)
    twin.load_state_dict(other.state_dict())
    assert torch.equal(twin(x), other(x))
    assert torch.equal(model(x), before)
    assert (len(backend.graphs), backend.runs) == (1, 9)
    saved = pickle.dumps(regionally_compile(twin, backend="eager"))
    assert torch.equal(pickle.loads(saved)(x), other(x))


def test_a_deleted_model_is_freed_without_the_collector():
    model = regionally_compile(Model(), backend="eager", example_inputs=torch.ones(2, 8))
    block = weakref.ref(chunk_modules(model, "blocks.*").blocks[0])
    with garbage_collection_paused():
        del model
        assert block() is None


def add_torch_hook(block, note):
    block.register_forward_pre_hook(lambda *_: note())


def add_accelerate_hook(block, note):
    def hooked(module, *args):
        note()
        return module._old_forward(*args)

    block._old_forward, block.forward = block.forward, partial(hooked, block)


def add_diffusers_hook(block, note):
    hooks = pytest.importorskip("diffusers.hooks")

    class Hook(hooks.ModelHook):
        def post_forward(self, module, output):
            note()
            return output

    hooks.HookRegistry.check_if_exists_or_initialize(block).register_hook(Hook(), "note")


@pytest.mark.parametrize("add", [add_torch_hook, add_accelerate_hook, add_diffusers_hook])
def test_hooks_from_before_and_after_stay_outside_and_run_once(backend, add):
    model, x, calls = Model(2), torch.randn(4, 8), []
    expected = model(x)
    add(model.blocks[0], lambda: calls.append(("before", torch.compiler.is_compiling())))
    chunk_modules(regionally_compile(model, backend=backend, fullgraph=True), "blocks.*", 2)
    add(model.blocks[1], lambda: calls.append(("after", torch.compiler.is_compiling())))
    assert_close(model(x), expected)
    assert calls == [("before", False), ("after", False)]
    assert (len(backend.graphs), backend.runs) == (1, 4)


def test_a_replaced_forward_and_torch_s_own_blocks_are_compiled(backend):
    model, x = Model(2, partial(nn.Linear, 8, 8)), torch.randn(2, 8)
    model.blocks[1].forward = lambda x: x * 3
    expected = model(x)
    assert torch.equal(
        regionally_compile(model, block_attrs="blocks", backend=backend)(x), expected
    )
    assert backend.runs == 2


def test_a_decorated_block_slices_outside_its_graph(backend):
    class Sliced(Block):
        forward = chunk_mbs_forward(2)(Block.forward)

    model = regionally_compile(Model(2, Sliced), backend=backend)
    assert [len(model(torch.randn(batch, 8))) for batch in (2, 4, 6)] == [2, 4, 6]
    assert (len(backend.graphs), backend.runs) == (1, 12)


def test_a_chunked_part_of_a_block_is_traced_into_its_graph(backend):
    model, x = Model(), torch.randn(5, 8)
    expected = model(x)
    regionally_compile(chunk_modules(model, "*.mlp", 2), backend=backend, fullgraph=True)
    assert_close(model(x), expected)
    (graph,) = backend.graphs
    assert sum(node.target is nn.functional.linear for node in graph.graph.nodes) == 3


def test_gradients_flow_through_compiled_blocks(backend):
    plain, x = Model(), torch.randn(2, 8)
    model = regionally_compile(copy.deepcopy(plain), backend=backend)
    with torch.enable_grad():
        assert_close(
            *(torch.autograd.grad(m(x).sum(), m.blocks[0].mlp.bias) for m in (model, plain))
        )


def test_examples_warm_every_token_count_after_the_other_units(backend):
    model, order = Model(), []

    def example(tokens):
        order.append(tokens)
        return {"x": torch.randn(tokens, 8)}

    regionally_compile(model, backend=backend, example_inputs=example)
    last = gp.WarmupRegistry([gp.B12xWarmupUnit("kernel", 0, lambda: order.append("kernel"))])
    with torch.enable_grad():
        report = gp.warm_up(model, max_tokens=20, registry=last)
    assert order == ["kernel", 1, 20]
    assert "compiled blocks of Model" in [unit.name for unit in report.units]
    with gp.freeze():
        for tokens in range(1, 21):
            model(torch.randn(tokens, 8))
    assert backend.runs == 3 * 22


@pytest.mark.parametrize("suppress", [False, True])
def test_freeze_catches_a_recompile_and_leaves_the_block_usable(backend, suppress):
    model = regionally_compile(Model(), backend=backend, example_inputs=[(torch.ones(2, 8),)])
    model = copy.deepcopy(model)
    gp.warm_up(model)
    message = r"block Block .* float32 \[5, 8\] \(no_grad\) at support.py"
    with torch._dynamo.config.patch(suppress_errors=suppress), gp.freeze():
        model(torch.randn(2, 8))
        for _ in range(2):
            with pytest.raises(gp.LateCompileError, match=message):
                model(torch.randn(5, 8))
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert len(backend.graphs) == 1
    with gp.freeze(on_miss="warn") as state, pytest.warns(LateCompileWarning, match=message):
        model(torch.randn(5, 8))
    assert (len(state.misses), len(backend.graphs), backend.runs) == (1, 2, 9)


def test_freeze_catches_the_part_after_a_graph_break(backend):
    class Branching(Block):
        def forward(self, x):
            return x.sin() if x.sum() > 0 else x.cos()

    model = regionally_compile(Model(1, Branching), backend=backend)
    model(torch.ones(2))
    with gp.freeze(), pytest.raises(gp.LateCompileError, match="Branching"):
        model(-torch.ones(2))


@pytest.mark.parametrize(
    ("model", "why"),
    [(nn.Linear(1, 1), "Linear names none in _repeated_blocks"), (Model(0), "holds none of them")],
)
def test_nothing_to_compile_warns_and_says_why(model, why):
    with pytest.warns(UserWarning, match=f"nothing to compile: .*{why}"):
        assert regionally_compile(model) is model


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "indcutor"}, ValueError, "indcutor"),
        ({"fulgraph": True}, TypeError, "fulgraph"),
        ({"example_inputs": ["text"]}, TypeError, "an example input must be"),
        ({"example_inputs": []}, ValueError, "empty list"),
        ({"block_attrs": ["blocks", "more"]}, ValueError, "block_attrs names 'more'"),
    ],
)
def test_bad_input_changes_nothing(options, error, message):
    model = Model()
    with pytest.raises(error, match=message):
        regionally_compile(model, **options)
    assert vars(model.blocks[0]).keys() == vars(Block()).keys()


def test_examples_that_were_given_with_a_wrapper_are_found_without_it(backend):
    wrapper = checkpoint_wrapper(model := Model())
    regionally_compile(wrapper, example_inputs=torch.randn(2, 8), backend=backend)
    gp.warm_up(model)
    assert len(backend.graphs) == 1


@pytest.mark.parametrize("late", [False, True])
def test_a_hook_within_one_block_is_not_lost_to_the_graph_of_the_others(backend, late):
    model, x = Model(), torch.randn(2, 8)
    plain, before = copy.deepcopy(model), model(x)
    regionally_compile(model, backend=backend)
    if late:
        model(x)
    plain.blocks[1].mlp.register_forward_hook(lambda module, args, y: -y)
    with model.blocks[1].mlp.register_forward_hook(lambda module, args, y: -y):
        assert_close(model(x), plain(x))
    assert_close(model(x), before)
    assert len(backend.graphs) == 2
