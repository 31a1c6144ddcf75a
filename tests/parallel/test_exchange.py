"""The collectives of a split model, against sums and stacks in one process."""

import copy
import pickle

import pytest
import torch

import glowplug as gp
from glowplug._util.launch_mode import launch_mode
from glowplug.jit.dependent import dependent_launches
from glowplug.parallel.exchange import Exchange, exchange_of, sum_of_parts
from tests.parallel.support import fake_group, on_ranks


def terms_of(rank, size):
    return torch.randn(size, 5, 24, generator=torch.Generator().manual_seed(rank))


def exchange_all(group, in_rank_order):
    exchange = Exchange.of(group, in_rank_order=in_rank_order)
    own = terms_of(exchange.rank, exchange.size)
    compiled = torch.compile(lambda x: exchange.all_reduce(x), backend="aot_eager", fullgraph=True)
    return {
        "sum": exchange.all_reduce(own.clone()),
        "compiled sum": compiled(own),
        "strided sum": exchange.all_reduce(own.clone()[:, :, ::2]),
        "stack": exchange.all_gather(own.to(torch.float8_e4m3fn)).float(),
        "own sum": sum_of_parts(exchange.reduce_scatter(own)),
        "column": exchange.all_gather(own[0, :, 3]),
        "one value": exchange.all_gather(own[0, :1, 3]),
        "empty": exchange.all_gather(own[:0]),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("size", "in_rank_order"), [(2, False), (3, True)])
def test_collectives_match_one_process(size, in_rank_order):
    terms = torch.stack([terms_of(rank, size) for rank in range(size)])
    total = sum(terms)
    for rank, found in enumerate(on_ranks(size, exchange_all, in_rank_order)):
        assert torch.equal(found["sum"], total)
        assert torch.equal(found["compiled sum"], total)
        assert torch.equal(found["strided sum"], total[:, :, ::2])
        assert torch.equal(found["stack"], terms.to(torch.float8_e4m3fn).float())
        assert torch.equal(found["own sum"], total[rank])
        assert torch.equal(found["column"], terms[:, 0, :, 3])
        assert torch.equal(found["one value"], terms[:, 0, :1, 3])
        assert found["empty"].shape == (size, 0, 5, 24)


def test_a_split_layer_is_copied_but_neither_pickled_nor_differentiated():
    with fake_group(2) as group:
        layer = gp.Linear(torch.randn(16, 32), dtype=torch.float32)
        assert exchange_of(layer) is None
        layer.sum_over = Exchange.of(group)
        assert exchange_of(copy.deepcopy(layer)) is layer.sum_over
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(layer)
        y = layer(torch.randn(2, 32, requires_grad=True))
        with pytest.raises(RuntimeError, match="gives no gradients"):
            y.sum().backward()


def test_the_launch_after_an_unfused_collective_is_not_dependent():
    with fake_group(2) as group:
        layer, x = gp.Linear(torch.randn(16, 32), dtype=torch.float32), torch.randn(2, 32)
        layer.sum_over = exchange = Exchange.of(group)
        for collective in layer, exchange.all_gather, exchange.reduce_scatter:
            with dependent_launches(True):
                assert not launch_mode.follows_collective
                collective(x)
                assert launch_mode.follows_collective
