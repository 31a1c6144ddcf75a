"""`reuse_packed_weight_storage`. `b12x/test_packed_objects.py` tries it on b12x's own objects."""

import logging
import math
import random
from collections import Counter, OrderedDict, deque, namedtuple
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.formats import FORMATS
from glowplug.weights import overlap
from glowplug.weights.matching import MAX_DEPTH
from glowplug.weights.storage import reuse_packed_weight_storage as reuse

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@dataclass(frozen=True, slots=True)
class FrozenSlots:
    first: object
    second: object


class Plain:
    def __init__(self, first, second):
        self.first, self.second = first, second


class PrivateSlot:
    __slots__ = ("__first", "unset")

    def __init__(self, first):
        self.__first = first


class Slots(PrivateSlot):
    __slots__ = "second"

    def __init__(self, first, second):
        super().__init__(first)
        self.second = second


class Tagged(list):
    def __init__(self, first, second):
        super().__init__([second])
        self.first = first


HOLDERS = {
    **{kind.__name__: kind for kind in (Pair, Frozen, FrozenSlots, Plain, Slots, Tagged)},
    "tuple": lambda *parts: parts,
    "list": lambda *parts: list(parts),
    "deque": lambda *parts: deque(parts),
    "dict": lambda a, b: {"a": a, 2: b},
    "proxy": lambda a, b: MappingProxyType({"a": a, "b": b}),
    "namespace": lambda a, b: SimpleNamespace(a=a, b=b),
}


class Operations(TorchDispatchMode):
    """Counts the torch operations that are not views."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise torch imports Dynamo, which takes seconds.

    def __enter__(self):
        super().__enter__()
        self.counts = Counter()
        return self.counts

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if not operation.is_view:
            self.counts[operation.overloadpacket.__name__] += 1
        return operation(*arguments, **(options or {}))


def bits(tensor):
    return tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}")).tolist()


def assert_reused(old, new, **operations):
    """For lists of tensors. `operations` is all the work allowed, so also shows no host read."""
    wanted, addresses = [bits(t) for t in new], [t.data_ptr() for t in old]
    with Operations() as counts:
        assert reuse(old, new) is old
    assert [bits(t) for t in old] == wanted
    assert [t.data_ptr() for t in old] == addresses
    assert not operations or counts == Counter(operations)


def assert_refused(old, new):
    """The tensors around the difference show that nothing is written before it is found."""
    old, new = [torch.zeros(2), old, torch.zeros(2)], [torch.ones(2), new, torch.ones(2)]
    with Operations() as counts:
        result = reuse(old, new)
    assert result is new
    assert not counts


def test_nothing_to_reuse():
    new = torch.ones(2)
    assert reuse(None, new) is new


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_nested_tensors_are_reused_and_never_read(hold):
    a, b, c, d = (torch.randn(3) for _ in range(4))
    old, new = hold(a, hold(b, "same")), hold(c, hold(d, "same"))
    with Operations() as counts:
        assert reuse(old, new) is old
    assert (a.tolist(), b.tolist(), counts) == (c.tolist(), d.tolist(), {"copy_": 2})
    assert_refused(old, hold(c, hold(d, "other")))


@pytest.mark.parametrize("name", FORMATS)
def test_quantized_weights(name):
    old, new = (gp.quantize(torch.randn(2, 128, 128), name) for _ in range(2))
    assert reuse(old, new) is old
    assert torch.equal(old.dequantize(), new.dequantize())
    assert_refused(old, replace(new, weight_only=not new.weight_only))


SAME = {
    "nan": lambda: [float("nan"), complex("nan"), np.float32("nan"), np.array([1, math.nan])],
    "values": lambda: [int("1000"), b"ab".upper(), torch.device("cpu"), torch.int8, range(3)],
    "sets": lambda: [frozenset("ab"), {1, (2, 3)}, torch.Size([2])],
    "objects": lambda: [Plain(1, 2), np.array([Plain(1, 2), None]), Path("a")],
    "shared": lambda: [logging.getLogger("glowplug"), Plain, np, len, bits],
}


@pytest.mark.parametrize("make", SAME.values(), ids=SAME)
def test_equal_metadata(make):
    old = torch.zeros(2), make()
    repr(old)  # A path caches its text.
    assert reuse(old, (torch.ones(2), make())) is old
    assert old[0].all()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (True, 1),
        (1, 1.0),
        (0.0, -0.0),
        (math.nan, 1.0),
        ({True: 0}, {1: 0}),
        ({True}, {1}),
        ({"a": 0}, {"b": 0}),
        ({"a": 0}, {"a": 0, "b": 0}),
        ([1], [1, 1]),
        ((1, 2), Pair(1, 2)),
        (SimpleNamespace(a=1), SimpleNamespace(a=1, b=1)),
        (np.zeros(2), np.ones(2)),
        (np.zeros(2), np.zeros((1, 2))),
        (np.zeros(2), np.zeros(2, dtype=np.int64)),
        (object(), object()),
        (lambda: 1, lambda: 2),
        (partial(max, 1), partial(max, 2)),
        (iter([1]), iter([2])),
        (random.Random(1), random.Random(2)),
        (torch.zeros(2), None),
        (torch.zeros(()), 0.0),
        (torch.zeros(2), torch.zeros(1, 2)),
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
        (torch.zeros(2), torch.zeros(2, device="meta")),
        (torch.zeros(2), torch.zeros(1).expand(2)),
        (torch.zeros(2, 2), torch.zeros(2, 2).T),
        (torch.zeros(0, 2), torch.zeros(0, 3)),
    ],
)
def test_differences(old, new):
    assert_refused(old, new)
    assert_refused(new, old)


def test_tensors_that_are_not_plain_memory():
    freed, z = torch.zeros(2), torch.ones(2, dtype=torch.complex64)
    freed.untyped_storage().resize_(0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.zeros(2)
    for odd in freed, fake, torch.ones(2).to_sparse():
        assert_refused(odd, torch.ones(2))
        assert_refused(torch.ones(2), odd)
    assert_refused(z, z.clone().conj())
    assert_refused(z.imag, z.clone().conj().imag)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_keys_in_another_order(kind):
    old = kind(a=torch.tensor(0), b=torch.tensor(0))
    assert reuse(old, kind(b=torch.tensor(2), a=torch.tensor(1))) is old
    assert old == {"a": 1, "b": 2}


def test_cycles_and_depth():
    def nest(value, depth, width=1):
        for _ in range(depth):
            value = [value] * width
        return value

    leaf = torch.zeros(1)
    # There are 2**64 paths to the leaf.
    old = nest(leaf, MAX_DEPTH, 2)
    assert id(reuse(old, nest(torch.ones(1), MAX_DEPTH, 2))) == id(old)
    for depth in MAX_DEPTH + 1, 5000:
        new = nest(torch.zeros(1), depth)
        assert id(reuse(nest(leaf, depth), new)) == id(new)
    assert leaf == 1
    loops = [], []
    for loop in loops:
        loop += [loop, loop]
    assert_refused(*loops)


def test_strides_that_address_nothing_and_tensors_with_no_memory():
    assert_reused([torch.zeros(1, 3)], [torch.ones(3).as_strided((1, 3), (7, 1))])
    assert_reused([torch.zeros(0, 3)], [torch.zeros(3, 0).T], copy_=0)
    shared = torch.empty(2, device="meta")
    old = [shared, shared]
    assert reuse(old, [torch.empty_like(shared) for _ in old]) is old


@pytest.mark.parametrize(
    "view",
    [lambda t: t.expand(3, 8), lambda t: t.unfold(0, 4, 1), lambda t: t.as_strided((3, 3), (1, 1))],
)
def test_tensors_that_overlap_themselves(view):
    memory = torch.randn(9)
    assert_reused([view(memory[:8])], [view(torch.randn(8))], copy_=1)
    assert_reused([view(memory[1:])], [view(memory[:8])], copy_=1, clone=1)


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2", "bfloat16", "uint16"]
)
def test_every_bit_is_copied(name):
    old, new = (torch.randperm(1024).byte().view(getattr(torch, name)) for _ in range(2))
    assert_reused([old[::2]], [new[::2]], copy_=1)
    assert_reused([old[2::2]], [old[:-2:2]], copy_=1, clone=1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_parameters_and_inference_tensors(mode):
    def kinds():
        with torch.inference_mode():
            inference = torch.randn(3)
        leaf = torch.nn.Parameter(torch.randn(3))
        return [torch.randn(3), inference, leaf, torch.randn(3, requires_grad=True) * 2]

    for turn in range(4):
        old, new = kinds(), kinds()
        before = [(t.requires_grad, t.grad_fn) for t in old]
        with mode():
            assert_reused(old, new[turn:] + new[:turn])
        assert [(t.requires_grad, t.grad_fn) for t in old] == before


def test_autograd_learns_of_the_write():
    old = torch.nn.Parameter(torch.ones(2))
    loss = old.square().sum()
    reuse(old, torch.zeros(2))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


ALIASES = {
    "same": lambda t: (t, t),
    "dtype": lambda t: (t, t.view(torch.uint8)),
    "shape": lambda t: (t, t.view(2, 2, 4).permute(2, 0, 1)),
    "partial": lambda t: (t[:3], t[2:]),
    "crossing": lambda t: (t[1], t[:, 2]),
    "one byte": lambda t: (t[0], t.view(torch.uint8).view(-1)[15:20]),
    "two storages": lambda t: (t, torch.from_numpy(t.numpy()[1:])),
}


@pytest.mark.parametrize("name", ALIASES)
def test_aliases(name):
    def shared():
        return list(ALIASES[name](torch.randn(4, 4)))

    def separate():
        return [shared()[0], shared()[1]]

    assert_reused(shared(), shared(), copy_=1 if name in ("same", "dtype", "shape") else 2)
    assert_reused(separate(), shared(), copy_=2)
    assert_refused(shared(), separate())


def test_aliases_at_another_offset():
    old, new = torch.randn(8), torch.randn(8)
    assert_refused([old[:4], old[2:6]], [new[:4], new[3:7]])


def test_a_field_that_stays_is_not_overwritten_through_an_alias():
    kept = Plain(torch.zeros(2), None)
    assert_refused([kept, kept.first], [kept, torch.ones(2)])


@pytest.mark.parametrize(
    "split", [lambda t: t.chunk(2), lambda t: t.chunk(2, 1), lambda t: (t[:, ::2], t[:, 1::2])]
)
def test_disjoint_views_of_one_storage(split):
    a, b = split(torch.randn(4, 6))
    assert_reused([a, b], [split(torch.randn(4, 6))[0] for _ in range(2)], copy_=2)
    untouched = b.clone()
    assert_reused([a], [split(torch.randn(4, 6))[1]], copy_=1)
    assert torch.equal(b, untouched)
    assert_reused([a], [b], copy_=1)


def test_new_values_inside_the_old():
    a, b, c = torch.randn(3, 6)
    assert_reused([a, b], [a.view(6), b], copy_=0)
    assert_reused([a, b], [a, a], copy_=1)
    assert_reused([a[1:]], [a[:-1]], copy_=1, clone=1)
    assert_reused([a, b, c], [b, a, torch.randn(6)], copy_=3, clone=2)


def test_an_overlap_too_hard_to_settle_counts_as_one(monkeypatch):
    memory = torch.randn(100)
    a, b = memory[::6][:10], memory[1::4][:10]
    new = [torch.randn(100)[::6][:10], torch.randn(100)[::4][:10]]
    assert_reused([a, b], new)

    def give_up(*arrays, max_work):
        raise np.exceptions.TooHardError

    monkeypatch.setattr(overlap.np, "shares_memory", give_up)
    assert_refused([a, b], new)


def random_case(rng):
    """Return memory, and views of it as (dtype, shape, strides, old byte, new byte)."""
    size = rng.choice([96, 192, 1024])
    memory = torch.randint(256, (size,), dtype=torch.uint8)
    views, shift = [], 4 * rng.randrange(size // 4)
    while len(views) < 2 or rng.random() < 0.5:
        dtype = rng.choice([torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32])
        shape = [rng.choice([0, *[1, 2, 3, 4] * 5]) for _ in range(rng.randrange(4))]
        strides = [rng.choice([0, 1, 1, 2, 3, 4, 8]) for _ in shape]
        old = rng.randrange(0, 64, dtype.itemsize)
        new = rng.choice([old, old + shift, old + shift, rng.randrange(0, size, dtype.itemsize)])
        view = dtype, shape, strides, old, new
        if all(byte < size for pair in byte_pairs(*view) for byte in pair) and new < size:
            views.append(view)
    return memory, views


def byte_pairs(dtype, shape, strides, old, new):
    for *index, byte in np.ndindex(*shape, dtype.itemsize):
        offset = sum(i * s for i, s in zip(index, strides, strict=True)) * dtype.itemsize + byte
        yield old + offset, new + offset


def random_tree(rng, leaves):
    hold = rng.choice(list(HOLDERS.values()))
    if len(leaves) == 1:
        return leaves[0] if rng.random() < 0.7 else hold(random_tree(rng, leaves), math.nan)
    cut = rng.randrange(1, len(leaves))
    return hold(random_tree(rng, leaves[:cut]), random_tree(rng, leaves[cut:]))


def test_random_structures_against_a_list_of_every_byte():
    outcomes = Counter()
    for seed in range(800):
        rng = random.Random(seed)
        memory, views = random_case(rng)
        olds, news = (
            [
                memory.view(dtype).as_strided(shape, strides, starts[side] // dtype.itemsize)
                for dtype, shape, strides, *starts in views
            ]
            for side in range(2)
        )
        place, tag = rng.randrange(len(views) + 1), rng.choice([*[1] * 12, True, 1.0, 2])
        olds.insert(place, 1)
        news.insert(place, tag)
        old, new = (random_tree(random.Random(seed), leaves) for leaves in (olds, news))

        moves = {pair for view in views for pair in byte_pairs(*view)}
        fits = repr(tag) == "1" and len(dict(moves)) == len(moves)
        moved = {target: source for target, source in moves if fits and target != source}
        before = memory.tolist()
        with Operations() as counts:
            assert reuse(old, new) is (old if fits else new), seed
        assert memory.tolist() == [before[moved.get(i, i)] for i in range(len(before))], seed
        assert ("clone" in counts) == bool(moved.keys() & moved.values()), seed
        assert counts.keys() <= {"copy_", "clone"}
        outcomes[repr(tag) == "1", fits, "clone" in counts] += 1
    assert len(outcomes) == 4
    assert min(outcomes.values()) > 50
