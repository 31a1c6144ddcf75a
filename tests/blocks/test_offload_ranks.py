"""`offload_blocks(group=)` on real gloo ranks. The oracle is a copy that is not offloaded."""

import copy
import gc
import io
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.blocks import chunk_modules, offload_blocks, regionally_compile, restore_blocks
from glowplug.errors import NoBackendError, ReloadError
from glowplug.parallel.exchange import Exchange
from tests.blocks.support import Block, Graphs, Model, packed, rows
from tests.parallel.support import DIED, die, on_ranks, outcome_of

SLICED = "keeps only a slice"


def own_seed(group):
    """From here on, each rank draws other random numbers."""
    torch.manual_seed(100 + group.rank())


def live_bytes():
    """Count the host storages of all tensors in the process."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class CopiedBytes(TorchDispatchMode):
    """Counts what `copy_` reads from tensors that were there when this was made."""

    def __init__(self):
        super().__init__()
        self.count = 0
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
        self._known = {tensor.untyped_storage() for tensor in tensors}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and args[1].untyped_storage() in self._known:
            self.count += args[1].nbytes
        return function(*args, **(kwargs or {}))


def dense():
    """Blocks of unequal size, whose bytes do not divide. One's slices are kept in pieces."""
    model = Model(0)
    for inner in 301, 77, 7001, 5, 260:
        model.blocks.append(nn.Sequential(nn.Linear(101, inner), nn.Linear(inner, 101)))
    model._layerwise_offload_blocks_attrs = "blocks"
    return model, lambda: (torch.randn(3, 101),)


def quantized():
    return packed("nvfp4", 4), lambda: (rows(3),)


def llama():
    from tests.hf.support import tiny

    model = tiny("llama", num_hidden_layers=4, hidden_size=128, intermediate_size=256)
    return model, lambda: (torch.randint(96, (2, 5)),)


def converted_mixtral():
    from tests.hf.support import tiny

    model = gp.hf.convert(tiny("mixtral", hidden_size=128), quantize="mxfp8")
    # Its fused blocks and its watches have then seen the weights.
    model.generate(torch.randint(96, (1, 3)), max_new_tokens=2)
    return model, lambda: (torch.randint(96, (2, 5)),)


def wan():
    import diffusers

    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=48,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=16,
        ffn_dim=200,
        num_layers=3,
        rope_max_seq_len=8,
    )
    inputs = lambda: (torch.randn(2, 4, 2, 4, 4), torch.tensor([3, 700]), torch.randn(2, 5, 16))  # noqa: E731
    return model.eval(), inputs


def first_output(model, inputs):
    output = model(*inputs)
    return output if isinstance(output, torch.Tensor) else output[0]


@torch.no_grad()
def measure_shares(group, makers):
    """Return for each model this rank's share of the blocks' host memory, and of the copies."""
    warnings.filterwarnings("error", ".*not freed")
    # The collector then walks only what this test makes.
    gc.freeze()
    shares = {}
    for make in makers:
        torch.manual_seed(0)
        model, make_inputs = make()
        own_seed(group)
        inputs = make_inputs()
        expected, state = first_output(model, inputs), copy.deepcopy(model.state_dict())
        _, blocks = gp.blocks.get_blocks_from_dit(model)
        block_bytes = sum(t.nbytes for b in blocks for t in (*b.parameters(), *b.buffers()))

        before = live_bytes()
        offload_blocks(model, "cpu", group=group)
        # The slots stand for device memory.
        gp.blocks.forward.BlockForward.installed_on(blocks[0]).streamer.release_memory()
        host_share = 1 - (before - live_bytes()) / block_bytes
        assert torch.equal(first_output(model, inputs), expected)
        with CopiedBytes() as copied:
            assert torch.equal(first_output(model, inputs), expected)
        shares[make.__name__] = host_share, copied.count / block_bytes
        del copied

        assert_close(restore_blocks(model).state_dict(), state, rtol=0, atol=0)
        assert torch.equal(first_output(model, inputs), expected)
    return shares


def check_shares(size, *makers):
    for shares in on_ranks(size, measure_shares, makers):
        for name, (host_share, copied_share) in shares.items():
            assert host_share == pytest.approx(1 / size, abs=0.03), name
            assert copied_share == pytest.approx(1 / size, abs=0.03), name


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_each_rank_keeps_and_copies_its_share(size):
    check_shares(size, dense, quantized)


@pytest.mark.parametrize(
    "size", [pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.full)]
)
def test_models_of_transformers_and_diffusers(size):
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    check_shares(size, llama, converted_mixtral, wan)


class Odd(Block):
    """Has ties, strides, and weights of no dimensions and of no elements."""

    def __init__(self):
        super().__init__(40)
        self.again = nn.Linear(40, 40)
        self.again.weight = self.mlp.weight
        self.turned = nn.Parameter(torch.randn(40, 40).t() / 8)
        self.gaps = nn.Parameter(torch.randn(80)[::2])
        self.gain = nn.Parameter(torch.randn((), dtype=torch.float64))
        self.mask = nn.Parameter(torch.rand(40) < 0.5, requires_grad=False)
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.turned.note = "kept"

    def forward(self, x):
        assert self.turned.note == "kept"
        y = self.again(super().forward(x)) @ self.turned
        return y * self.gain * self.mask + self.gaps + self.nothing.sum()


def ties_and_views(group):
    warnings.filterwarnings("error", ".*not freed")
    plain = Model(3, Odd)
    plain.blocks[2].norm = plain.blocks[0].norm
    plain.head = plain.blocks[1].norm
    model = copy.deepcopy(plain)
    for block in model.blocks:
        block.turned.note = "kept"
    # One storage holds a weight of each block, and one from outside them.
    flat = torch.cat([*(block.mlp.bias for block in plain.blocks), plain.scale[None]]).detach()
    for block, values in zip(model.blocks, flat.split(40), strict=False):
        block.mlp.bias.data = values
    model.scale.data = flat[-1]
    del flat, values
    model.blocks[0].turned.grad = torch.ones(40, 40)
    attributes = [set(vars(module)) for module in model.modules()]
    own_seed(group)
    x = torch.randn(2, 40)
    for slots in 1, 2, 5:
        offload_blocks(model, "cpu", group=group, slots=slots)
        for mode in torch.enable_grad, torch.inference_mode:
            with mode():
                assert torch.equal(model(x), plain(x))
        restore_blocks(model)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert [set(vars(module)) for module in model.modules()] == attributes
    block = model.blocks[0]
    assert block.again.weight is block.mlp.weight
    assert (type(block.turned), block.turned.stride()) == (nn.Parameter, (1, 40))
    assert (block.turned.requires_grad, block.mask.requires_grad) == (True, False)
    assert block.turned.grad.sum() == 1600

    held = model.blocks[1].turned
    with pytest.warns(RuntimeWarning, match="6,400 bytes .* are not freed") as caught:
        offload_blocks(model, "cpu", group=group)
    assert (caught[0].filename, held.shape) == (__file__, (40, 40))


def different_calls(group):
    rank, plain = group.rank(), Model(4)
    model = offload_blocks(copy.deepcopy(plain), "cpu", group=group)
    own_seed(group)
    x = torch.randn(2, 8)
    # Any order is right, if all ranks keep it.
    for index in 3, 3, 0, 2, 1, 2, 0, 1, 3:
        assert torch.equal(model.blocks[index](x), plain.blocks[index](x))
    model.blocks[0](x)
    with pytest.raises(RuntimeError, match=r"rank 0 runs blocks\.1 and rank 1 runs blocks\.2"):
        model.blocks[1 + rank](x)
    with pytest.raises(RuntimeError, match=r"rank 0 runs blocks\.0 and rank 1 restores"):
        restore_blocks(model) if rank else model(x)
    assert torch.equal(model(x), plain(x))

    # Only one rank loses the block that was prefetched.
    model.blocks[0](x)
    if rank == 1:
        gp.sleep(model)
        gp.wake(model)
    assert torch.equal(model.blocks[1](x), plain.blocks[1](x))

    # Waking the last block makes new slots.
    gp.sleep(model.blocks[3])
    model.blocks[1](x), model.blocks[0](x)
    gp.wake(model.blocks[3])
    assert torch.equal(model(x), plain(x))

    def fail(*_):
        if rank == 1:
            raise torch.OutOfMemoryError("no room")

    def write(module, *_):
        if rank == 1:
            module.bias.detach().add_(1)

    for hook, message in (fail, "no room"), (write, r"blocks\.3 has written to its own weights"):
        with model.blocks[3].mlp.register_forward_hook(hook):  # noqa: SIM117
            with pytest.raises(RuntimeError, match=message if rank else f"rank 1.*{message}"):
                model(x)
        assert torch.equal(model(x), plain(x))

    first, second = model.blocks[:2]
    first.mlp, second.mlp = second.mlp, first.mlp
    with pytest.raises(RuntimeError, match="offloaded as part of another block"):
        model(x)


def the_next_block_is_on_its_way(group):
    model, steps = offload_blocks(Model(3), "cpu", group=group), []
    start = Exchange.start_all_gather_in_place

    def noting_start(exchange, parts):
        steps.append("start")
        pending = start(exchange, parts)

        def wait(*_):
            steps.append("wait")
            pending.work.wait()

        return pending._replace(work=mock.Mock(wait=wait))

    for block in model.blocks:
        block.mlp.register_forward_hook(lambda *_: steps.append("run"))
    with mock.patch.object(Exchange, "start_all_gather_in_place", noting_start):
        model(torch.randn(2, 8))
    assert " ".join(steps) == "start start wait run start wait run wait run"


def refusals(group):
    rank = group.rank()

    def differing(change):
        torch.manual_seed(0)
        model = Model(2, partial(Block, 128))
        model.blocks.append(packed(count=1).blocks[0])
        if rank == 1:
            with torch.no_grad():
                change(model)
        return model

    def swap_rows(model):
        weight = model.blocks[1].mlp.weight
        weight[[0, 1]] = weight[[1, 0]]

    def transpose_in_memory(model):
        weight = model.blocks[1].mlp.weight
        weight.data = weight.t().contiguous().t()

    def reorder(model):
        model.blocks[0]._modules["norm"] = model.blocks[0]._modules.pop("norm")

    def split(model):
        model.blocks[2].mlp.sum_over = Exchange.of(group)

    for change, options, message in (
        (lambda m: m.blocks[0].mlp.weight[-1, -1].add_(1e-6), {}, r"weight blocks\.0\.mlp\.weight"),
        (lambda m: m.blocks[2].mlp.weight_values[3, 3].add_(1), {}, r"blocks\.2\.mlp\.weight_val"),
        (swap_rows, {}, r"same weight blocks\.1\.mlp\.weight"),
        (transpose_in_memory, {}, "strides"),
        (reorder, {}, r"order and ties of weights in blocks\.0"),
        (lambda m: m.blocks.pop(1), {}, "same blocks"),
        (lambda m: m.blocks[0].half(), {}, "float16"),
        (id, {"slots": 2 + rank}, "same slots: rank 0 has 2, and rank 1 has 3"),
        (id, {"slots": 1 - rank}, "slots must be between 1"),
        (split, {}, "split by tensor parallelism"),
    ):
        model = differing(change)
        before = [set(vars(m)) for m in model.modules()], list(map(id, model.parameters()))
        with pytest.raises(ValueError, match=message):
            offload_blocks(model, "cpu", group=group, **options)
        assert (
            [set(vars(m)) for m in model.modules()],
            list(map(id, model.parameters())),
        ) == before

    # The ranks have other GPUs, for which the weights are packed differently.
    with gp.offline(["sm90", "sm120"][rank]), pytest.raises(ValueError, match="same packed layout"):
        offload_blocks(differing(id), "meta", group=group)
    with pytest.raises(TypeError, match="group must be a process group"):
        offload_blocks(Model(), "cpu", group="world")

    # A group of one rank is a plain offload.
    alone, _ = dist.new_subgroups(1)
    model = differing(swap_rows)
    state = copy.deepcopy(model.state_dict())
    assert_close(offload_blocks(model, "cpu", group=alone).state_dict(), state, rtol=0, atol=0)


def failures_midway(group):
    from glowplug.blocks import gathering

    def failing_at_third_call(name):
        function = getattr(gathering, name)
        effects = [mock.DEFAULT] * 9
        if group.rank() == 1:
            effects[2] = MemoryError("no room")
        return mock.patch.object(gathering, name, mock.Mock(wraps=function, side_effect=effects))

    plain, x = packed(count=4), rows(2)
    model = copy.deepcopy(plain)
    error = MemoryError if group.rank() == 1 else RuntimeError
    with failing_at_third_call("cut_slice"), pytest.raises(error, match="no room"):
        offload_blocks(model, "cpu", group=group)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    offload_blocks(model, "cpu", group=group)
    with failing_at_third_call("whole_weights"), pytest.raises(error, match="no room"):
        restore_blocks(model)
    assert torch.equal(model(x), plain(x))
    with pytest.raises(ValueError, match="unknown device"):
        restore_blocks(model, ["cpu", "gpu"][group.rank()])
    assert_close(restore_blocks(model).state_dict(), plain.state_dict(), rtol=0, atol=0)


def uses_of_the_weights(group):
    plain, other = packed(), packed()
    model = offload_blocks(copy.deepcopy(plain), "cpu", group=group)
    own_seed(group)
    x, state, gain = rows(3), other.state_dict(), model.blocks[0].gain
    assert (gain.shape, gain.dtype, isinstance(gain, nn.Parameter)) == ((128,), x.dtype, True)

    def stream():
        with gp.WeightManager(model).updating() as update:
            update.add(state)

    for attempt in (
        model.state_dict,
        model.blocks[0].mlp.state_dict,
        lambda: model.blocks[0].mlp.unpack()["weight"].dequantize(),
        lambda: model.blocks[0].mlp(x),
        lambda: model.load_state_dict(state),
        lambda: model.load_state_dict(state, assign=True),
        lambda: model.blocks[1].mlp.load_state_dict(other.blocks[1].mlp.state_dict()),
        lambda: gp.WeightManager(model).reload(state),
        lambda: gp.WeightManager(model, group=group).reload(state),
        lambda: gp.WeightManager(other).reload(model),
        stream,
        lambda: torch.save(model, io.BytesIO()),
        gain.sum,
        gain.tolist,
        gain.data.zero_,
        lambda: x * gain,
        lambda: setattr(gain, "data", x[0]),
    ):
        with pytest.raises(RuntimeError, match=SLICED):
            attempt()
    assert torch.equal(model(x), plain(x))

    twin = copy.deepcopy(model)
    assert torch.equal(twin(x), plain(x))
    restore_blocks(twin).load_state_dict(state)
    assert torch.equal(twin(x), other(x))
    assert torch.equal(model(x), plain(x))

    # A weight that is assigned later is whole, and may differ between ranks.
    for each in model, plain:
        each.blocks[2].gain = nn.Parameter(x[0].clone(), requires_grad=False)
        each.load_state_dict({"blocks.2.gain": x[1], "scale": torch.tensor(3.0)}, strict=False)
    assert torch.equal(model(x), plain(x))

    gp.sleep(model, keep_weights=False)
    gp.wake(model)
    with pytest.raises(ReloadError):
        model(x)
    gp.WeightManager(restore_blocks(model)).reload(state)
    assert torch.equal(model(x), other(x))


def packing_for_another_device(group):
    plain = packed()
    with gp.offline("sm90"):
        model = offload_blocks(copy.deepcopy(plain), "meta", group=group)
        there = copy.deepcopy(plain).to("meta")
        shapes = [{name: t.shape for name, t in m.named_buffers()} for m in (model, there, plain)]
        assert shapes[0] == shapes[1] != shapes[2]
        assert model(rows(0, "meta")).is_meta
    with gp.offline("sm120"), pytest.raises(NoBackendError, match="cannot be repacked"):
        model(rows(0, "meta"))
    with gp.offline("sm90"):
        gp.blocks.forward.BlockForward.installed_on(model.blocks[0]).streamer.make_whole()
        assert_close(model.blocks.state_dict(), plain.blocks.state_dict(), rtol=0, atol=0)


def run_all(group, *checks):
    for check in checks:
        torch.manual_seed(0)
        check(group)


def test_odd_weights_and_odd_calls():
    checks = ties_and_views, different_calls, the_next_block_is_on_its_way
    on_ranks(2, run_all, *checks, packing_for_another_device)


def test_what_is_refused_or_fails_leaves_the_model_whole():
    on_ranks(2, run_all, refusals, failures_midway, uses_of_the_weights)


def without_rank_1(group, leaves_by):
    model = offload_blocks(Model(), "cpu", group=group)
    if group.rank() == 1 and leaves_by == "death":
        model.blocks[1].mlp.register_forward_hook(lambda *_: die())
    elif group.rank() == 1:
        # It goes on to a collective of its own, which must not be taken for a block.
        return dist.barrier()
    outcome = outcome_of(model, torch.randn(2, 8))
    if leaves_by != "death":
        dist.barrier()
    return outcome


@pytest.mark.parametrize(
    "leaves_by",
    [pytest.param("death", marks=pytest.mark.slow), pytest.param("return", marks=pytest.mark.full)],
)
def test_a_rank_that_dies_or_makes_no_call_is_named(leaves_by):
    outcome, other = on_ranks(2, without_rank_1, leaves_by, timeout=10, may_die=[1])
    assert outcome.startswith("RankError: rank 1 ")
    assert (other == DIED) == (leaves_by == "death")


@torch.no_grad()
def with_the_other_tools(group):
    plain, backend = packed(), Graphs()
    model = offload_blocks(copy.deepcopy(plain), "cpu", group=group)
    own_seed(group)
    # The ranks run other numbers of chunks.
    x = rows(4 + 2 * group.rank())
    regionally_compile(model, backend=backend, fullgraph=True, example_inputs=x)
    gp.warm_up(chunk_modules(model, "blocks.*", 2), group=group)
    with gp.freeze():
        assert torch.equal(model(x), torch.cat([plain(part) for part in x.split(2)]))
    assert len(backend.graphs) == 1

    torch.manual_seed(0)
    plain, backend, x = Model(4), Graphs(), x[:, :8].float()
    model = torch.compile(offload_blocks(copy.deepcopy(plain), "cpu", group=group), backend=backend)
    assert torch.equal(model(x), plain(x))
    assert backend.runs >= 4


@torch.no_grad()
def generating_with_adapters(group):
    import peft

    plain, _ = converted_mixtral()
    torch.manual_seed(0)
    model, _ = converted_mixtral()
    offload_blocks(model, "cpu", group=group)
    own_seed(group)
    ids = torch.randint(96, (1, 4))
    expected = plain.generate(ids, max_new_tokens=4)
    gp.warm_up(model, cudagraph_capture_sizes=[1], max_seq_len=16, group=group)
    assert torch.equal(model.generate(ids, max_new_tokens=4), expected)

    # Each rank has an adapter of its own.
    config = {"r": 4, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False}
    without = plain(ids).logits
    plain, model = (peft.get_peft_model(m, peft.LoraConfig(**config)) for m in (plain, model))
    # PEFT's own loader asks for the model's state dict.
    with pytest.raises(RuntimeError, match=SLICED):
        peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(plain))
    model.load_state_dict({n: p for n, p in plain.named_parameters() if "lora" in n}, strict=False)
    assert torch.equal(model(ids).logits, plain(ids).logits)
    assert not torch.equal(model(ids).logits, without)
    restore_blocks(model.get_base_model())
    assert torch.equal(model(ids).logits, plain(ids).logits)

    # An adapter that is there before is sliced with the rest, and so must be the same.
    with pytest.raises(ValueError, match=r"same weight .*lora_A"):
        offload_blocks(model, "cpu", group=group)
    for name, parameter in (*model.named_parameters(), *plain.named_parameters()):
        if "lora" in name:
            dist.broadcast(parameter, 0, group)
    offload_blocks(model, "cpu", group=group)
    assert torch.equal(model(ids).logits, plain(ids).logits)
    with model.disable_adapter():
        assert torch.equal(model(ids).logits, without)


@torch.no_grad()
def offloading_a_split_model(group, folder):
    model, ids = gp.hf.load(folder, group=group, device="cpu"), torch.randint(96, (1, 4))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options).logits
    with pytest.raises(ValueError, match="split by tensor parallelism"):
        offload_blocks(model, "cpu", group=group)
    offload_blocks(model, "cpu")
    assert_close(model.generate(ids, **options).logits, expected, atol=0.03, rtol=0.03)


@pytest.mark.slow
def test_a_split_model_is_offloaded_without_a_group(tmp_path):
    llama()[0].save_pretrained(tmp_path)
    on_ranks(2, offloading_a_split_model, str(tmp_path))


@pytest.mark.full
def test_compiling_and_chunking():
    on_ranks(2, with_the_other_tools)


@pytest.mark.full
def test_generating_with_adapters():
    pytest.importorskip("peft")
    on_ranks(2, generating_with_adapters)
