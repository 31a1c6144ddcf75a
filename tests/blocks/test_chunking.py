import copy
import inspect
import pickle
import random
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from glowplug.blocks import chunk_mbs_forward, chunk_modules, regionally_compile
from tests.blocks.support import Model

Pair = namedtuple("Pair", ["first", "second"])


@dataclass(frozen=True)
class Box:
    value: object
    note: str = field(default="kept", init=False)


class Table(dict):
    pass


# How to put a value into each kind of container, and to take it out.
CONTAINERS = [
    (lambda v: (None, v), lambda c: c[1]),
    (lambda v: [v, "text"], lambda c: c[0]),
    (lambda v: {"k": v, "n": 3}, lambda c: c["k"]),
    (lambda v: OrderedDict(k=v), lambda c: c["k"]),
    (lambda v: Table(k=v), lambda c: c["k"]),
    (lambda v: UserDict(k=v), lambda c: c["k"]),
    (lambda v: Pair(v, None), lambda c: c.first),
    (Box, lambda c: c.value),
]


def nest(value, kinds):
    for put, _ in kinds:
        value = put(value)
    return value


@pytest.mark.parametrize("seed", range(60))
def test_any_slicing_gives_the_unchunked_values_types_and_gradients(seed):
    draw = random.Random(seed)
    batch, size, dim = draw.randint(2, 9), draw.randint(1, 6), draw.randint(-3, 2)
    inward, outward = (draw.choices(CONTAINERS, k=draw.randint(0, 3)) for _ in range(2))
    shape = [batch if axis == dim % 3 else draw.randint(1, 3) for axis in range(3)]
    x, y = (torch.randint(-9, 9, shape).double().requires_grad_() for _ in range(2))
    shared, whole = x.detach().sum(dim, keepdim=True), torch.arange(float(batch))
    seen = []

    def function(a, b, c, d):
        for _, take in reversed(inward):
            a = take(a)
        seen.append(a.shape[dim])
        return nest(a * b * c + d.sum(), outward)

    indices, names = [], []
    for index, name in enumerate("abc"):
        where, key = draw.choice([(indices, index), (indices, index - 4), (names, name)])
        where.append(key)
    values, by_position = [nest(x, inward), y, shared, whole], draw.randint(0, 4)
    args, kwargs = values[:by_position], dict(list(zip("abcd", values, strict=True))[by_position:])
    actual = chunk_mbs_forward(size, dim, indices or None, names or None)(function)(*args, **kwargs)
    assert seen == [len(part) for part in whole.split(size)]
    expected = function(*args, **kwargs)
    assert repr(actual).count("None") == repr(expected).count("None")
    for _, take in reversed(outward):
        assert type(actual) is type(expected)
        actual, expected = take(actual), take(expected)
    assert torch.equal(actual, expected)
    assert_close(*(torch.autograd.grad(out.square().sum(), (x, y)) for out in (actual, expected)))


def test_a_batch_that_fits_passes_straight_through():
    given = [torch.ones(4, 2)]
    assert chunk_mbs_forward(4)(lambda x: x)(given) is given
    empty = torch.ones(0, 2)
    assert chunk_mbs_forward(4)(lambda x, y: x)(empty, torch.ones(1)) is empty


def test_outputs_that_are_none_passed_on_or_flattened():
    x, bias = torch.randn(5, 3), torch.ones(1, 3)
    assert chunk_mbs_forward(2)(lambda x: None)(x) is None
    flat, same, top = chunk_mbs_forward(2)(lambda x, b: (x.flatten(), b, x.max(1)))(x, bias)
    assert torch.equal(flat, x.flatten())
    assert same is bias
    assert torch.equal(top.indices, x.argmax(1))


def test_methods_variadic_functions_and_torch_s_own():
    class Scaler:
        @chunk_mbs_forward(2, chunk_arg_indexs=0)
        def apply(self, x, factors):
            return x * factors + len(x)

    x = torch.randn(4, 4)
    assert torch.equal(Scaler().apply(x, x[0]), x * x[0] + 2)
    variadic = chunk_mbs_forward(2, 0, [-1], "z")(lambda *a, **k: a[-1] @ a[0] + k["z"])
    assert_close(variadic(x, None, x, z=x), x @ x + x)
    assert_close(chunk_mbs_forward(3, 0, [0])(torch.matmul)(x, x), x @ x)


KEPT = torch.zeros(2)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (None, {"chunk_mbs": 0}, ValueError, "chunk_mbs must be between 1"),
        (None, {"chunk_mbs": 1.5}, TypeError, "chunk_mbs must be an integer"),
        (None, {"chunk_arg_indexs": ["x"]}, TypeError, "entry of chunk_arg_indexs"),
        (None, {"chunk_arg_indexs": []}, ValueError, "name no argument"),
        (nn.ReLU(), {}, TypeError, "chunk_modules takes modules"),
        (lambda x, y: x, {"chunk_arg_indexs": [-3]}, ValueError, "has -3, but"),
        (lambda x, y: x, {"chunk_kwarg_names": "z"}, ValueError, "has 'z', but"),
        (lambda x, y: x, {"chunk_arg_indexs": [0, 1]}, ValueError, "x has 4 and y has 3"),
        (lambda x, y: x, {"chunk_mbs": 9, "chunk_kwarg_names": "y"}, ValueError, "differ"),
        (lambda x, y: x, {"batch_dim": 2}, ValueError, r"x of .* is \[4, 3\], which has no"),
        (lambda x, y, z=None: x, {"chunk_arg_indexs": 2}, ValueError, "none of the arguments"),
        (lambda x, y: x.sum(), {}, ValueError, "no batch in dimension 0"),
        (lambda x, y: x.sum(0), {}, ValueError, "no batch in dimension 0"),
        (lambda x, y: float(x.sum()), {}, ValueError, "only tensors can be joined"),
        (lambda x, y: x if x[0, 0] else None, {}, ValueError, "only tensors can be joined"),
        (lambda x, y: [x] * int(x[0, 0]), {}, ValueError, "differ in structure"),
        (lambda x, y: KEPT.copy_(x[:, 0]), {}, ValueError, "the same tensor for every chunk"),
    ],
)
def test_bad_input(function, options, error, message):
    options = {"chunk_mbs": 2, "chunk_arg_indexs": [0]} | options
    with pytest.raises(error, match=message):
        chunk_mbs_forward(**options)(function)(torch.arange(12.0).view(4, 3), torch.ones(3))


def batch_sizes(model, module):
    sizes = []
    with module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        model(torch.randn(5, 8))
    return sizes


def test_a_pattern_takes_the_outermost_modules_and_replaces_earlier_chunking():
    model, x = Model(), torch.randn(5, 8)
    expected, signature = model(x), inspect.signature(model.blocks[0].forward)
    assert chunk_modules(model, "blocks.*", 1) is model
    chunk_modules(model, ["blocks.[01]"], chunk_mbs=3, chunk_kwarg_names="x")
    assert "forward" not in vars(model.blocks[0].mlp)
    assert inspect.signature(model.blocks[0].forward) == signature
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert [batch_sizes(each, block.mlp) for block in each.blocks] == [[3, 2], [3, 2], [1] * 5]
        assert batch_sizes(each, each.blocks[0]) == [5]
        assert_close(each(x), expected)
    chunk_modules(model, "", 4)
    assert batch_sizes(model, model.blocks[0]) == [4, 1]


@pytest.mark.parametrize(
    ("patterns", "names", "message"),
    [
        (["blocks.0", "*.attn"], None, r"'\*.attn' matches no module"),
        (["blocks.0", "blocks"], None, "'blocks' matches no module"),
        (["blocks.0", "*.mlp"], "x", "Linear.forward takes"),
        ([], None, "patterns is empty"),
    ],
)
def test_a_bad_pattern_changes_nothing(patterns, names, message):
    model = Model()
    with pytest.raises(ValueError, match=message):
        chunk_modules(model, patterns, chunk_kwarg_names=names)
    assert batch_sizes(model, model.blocks[0].mlp) == [5]


def test_a_container_with_nothing_to_slice_is_not_copied():
    def function(x, log):
        log["sizes"].append(len(x))
        return x

    log = {"sizes": [], "scale": torch.ones(1)}
    chunk_mbs_forward(2)(function)(torch.ones(3), log)
    assert log["sizes"] == [2, 1]


def test_a_parameter_named_cls_is_not_always_a_class():
    class Head(nn.Module):
        def forward(self, cls, table):
            return cls @ table + len(cls)

        @classmethod
        @chunk_mbs_forward(2, chunk_arg_indexs=0)
        def count(cls, x):
            return x + len(x)

    x = torch.randn(4, 4)
    assert_close(chunk_modules(Head(), "", 2, chunk_kwarg_names="cls")(x, x), x @ x + 2)
    assert_close(chunk_mbs_forward(2, 0, [-2])(Head().forward)(x, x), x @ x + 2)
    assert_close(chunk_mbs_forward(2)(lambda cls, x: cls + x)(x, x), x + x)
    assert_close(Head.count(x), x + 2)


def test_a_decorated_bound_forward_follows_a_copy_and_slices_outside_the_graph(backend):
    model, x = Model().requires_grad_(False), torch.randn(4, 8)
    for block in model.blocks:
        block.forward = chunk_mbs_forward(2, chunk_arg_indexs=0)(block.forward)
    other = copy.deepcopy(model)
    for parameter in other.blocks.parameters():
        parameter.zero_()
    assert_close(other(x), x * model.scale)
    expected = model(x)
    assert_close(regionally_compile(model, backend=backend)(x), expected)
    model(torch.randn(6, 8))
    assert (len(backend.graphs), backend.runs) == (1, 15)


def test_a_forward_that_was_put_back_is_chunked_again():
    model = chunk_modules(Model(), "blocks.*", 1)
    del model.blocks[0].forward
    model.blocks[1].forward = type(model.blocks[1]).forward.__get__(model.blocks[1])
    chunk_modules(model, "blocks.*", 3)
    assert [batch_sizes(model, block.mlp) for block in model.blocks] == [[3, 2]] * 3
