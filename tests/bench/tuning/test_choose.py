import itertools
import math
import random
from dataclasses import replace

import pytest

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.triton.tables import Variant, variant_at
from glowplug.bench.tuning.choose import MAX_VARIANTS, choose, crossover

A, B, C = (Variant(rows, 64, 4, 3) for rows in (16, 32, 64))


def costs(**times):
    """Times by variant at the sizes 1, 2, 3..."""
    variants = {"a": A, "b": B, "c": C}
    columns = enumerate(zip(*times.values(), strict=True), 1)
    return {
        size: {variants[name]: math.log(t) for name, t in zip(times, column, strict=True) if t}
        for size, column in columns
    }


def test_each_range_gets_its_fastest_variant():
    chosen = choose(costs(a=[10, 10, 30], b=[20, 20, 20], c=[None, 15, 10]), [B])
    assert chosen == (replace(A, up_to=2), C)


def test_noise_changes_nothing_and_a_small_gain_adds_no_binary():
    assert choose(costs(a=[100, 100], b=[99, 99]), [A]) == (A,)
    assert choose(costs(a=[100, 100], b=[96, 96]), [A]) == (B,)
    assert choose(costs(a=[100, 100], b=[96, 200]), [A]) == (A,)
    assert choose(costs(a=[100, 300], b=[101, 100]), [replace(A, up_to=1), B]) == (B,)


def test_a_size_with_no_working_variant_is_an_error():
    with pytest.raises(RuntimeError, match="cover the sizes"):
        choose(costs(a=[1, None]), [A])


def test_the_choice_is_short_and_as_fast_as_any_short_list():
    generator = random.Random(0)
    for _ in range(30):
        # Steps of four dwarf the price of a binary, so the best list is simply the fastest.
        table = costs(**{name: [4 ** generator.randrange(4) for _ in range(6)] for name in "abc"})
        lists = itertools.product((A, B, C), repeat=6)
        short = (each for each in lists if len(list(itertools.groupby(each))) <= MAX_VARIANTS)
        best = min(sum(table[s][v] for s, v in enumerate(each, 1)) for each in short)
        chosen = choose(table, [A])
        assert len(chosen) <= MAX_VARIANTS
        assert sum(table[s][variant_at(chosen, s)] for s in table) == pytest.approx(best)


@pytest.mark.parametrize(
    ("quantized", "limit"),
    [((1, 1, -1), 16), ((1, -1, -1), 1), ((-1, -1, -1), 0), ((0, 0, -0.01), MAX_COUNT)],
)
def test_crossover(quantized, limit):
    sizes = 1, 16, 256
    assert crossover(dict.fromkeys(sizes, 0), dict(zip(sizes, quantized, strict=True))) == limit
