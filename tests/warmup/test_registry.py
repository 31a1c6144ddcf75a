"""Units, the registry and the scheduler, with no compiling."""

import dataclasses
import random
from types import SimpleNamespace

import pytest
import torch

import glowplug as gp
from tests.samples import Block


def test_token_counts():
    counts = gp.b12x_warmup_token_counts
    assert counts(max_tokens=32, cudagraph_capture_sizes=[8, 0, 2, -4, 8, 64]) == (1, 2, 8, 32, 64)
    assert counts(max_tokens=0) == (1,)
    generator = random.Random(0)
    for _ in range(100):
        most, *sizes = (generator.randint(-3, 20) for _ in range(generator.randint(1, 9)))
        expected = tuple(n for n in range(1, 21) if n in (1, most, *sizes))
        assert counts(max_tokens=most, cudagraph_capture_sizes=iter(sizes)) == expected
    for bad in ({"max_tokens": 1.5}, {"max_tokens": 1, "cudagraph_capture_sizes": "12"}):
        with pytest.raises(TypeError, match="integer"):
            counts(**bad)


def test_units_with_equal_keys_run_once():
    calls = []
    unit = gp.B12xWarmupUnit("first", ("shape", 1), lambda: calls.append("first"))
    foreign = SimpleNamespace(name="other", key=2, compile=lambda: calls.append("other"))
    registry = gp.WarmupRegistry([unit, foreign])
    assert not registry.add(dataclasses.replace(unit, compile=lambda: calls.append("again")))
    report = gp.warm_up([foreign], registry=registry)
    assert calls == ["other", "first"]
    assert [(unit.name, unit.count) for unit in report.units] == [("other", 2), ("first", 2)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        unit.key = 3


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        (SimpleNamespace(name="a", key=1), "needs `compile`"),
        (gp.B12xWarmupUnit("a", [1], print), "not hashable"),
        (gp.B12xWarmupUnit("a", 1, None), "not callable"),
    ],
)
def test_bad_units_are_refused(unit, message):
    with pytest.raises(TypeError, match=message):
        gp.WarmupRegistry().add(unit)


def test_a_failing_unit_or_provider_stops_no_other():
    calls, model = [], torch.nn.Sequential(torch.nn.Identity())
    model[0].b12x_warmup_provider = SimpleNamespace(get_b12x_warmup_unit=lambda *_: {}["lost"])
    broken = gp.B12xWarmupUnit("broken", 1, lambda: 1 / 0)
    sound = gp.B12xWarmupUnit("sound", 2, lambda: calls.append(1))
    with pytest.raises(gp.WarmupError, match=r"broken: ZeroDivisionError.*0: KeyError") as caught:
        gp.warm_up([broken, model, sound])
    assert calls == [1]
    assert caught.value.report.failed == 2
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_providers_follow_vllms_convention():
    asked, ran = [], []

    def get_unit(layer, token_counts, output_dtype):
        asked.append((layer, token_counts, output_dtype))
        return SimpleNamespace(name="theirs", key=0, compile=lambda: ran.append(1))

    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, dtype=torch.float16) for _ in range(2)))
    for layer in model:
        layer.b12x_warmup_provider = SimpleNamespace(get_b12x_warmup_unit=get_unit)
    gp.warm_up(model, max_tokens=64, cudagraph_capture_sizes=[4])
    assert asked == [(layer, (1, 4, 64), torch.float16) for layer in model]
    assert ran == [1]


def test_our_layers_offer_units_by_that_convention():
    def keys(counts):
        return [
            layer.b12x_warmup_provider.get_b12x_warmup_unit(layer, counts, torch.bfloat16).key
            for layer in Block(device="meta").children()
        ]

    with gp.offline("sm120"):
        assert keys((1, 4096)) == keys((1, 2, 64, 4096))
        assert not set(keys((1,))) & set(keys((1, 4096)))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (3, {}, "cannot warm up int"),
        ([], {"max_tokens": 0}, "max_tokens must be between 1"),
        ([], {"device": "cuda:99"}, "GPUs, got cuda:99"),
        ([], {"jobs": 0}, "jobs must be between 1"),
        ([], {"page_size": 16}, "page_size applies only to a profile"),
        ("llama-3.1-8b", {"pages": 16}, "unknown key 'pages'"),
        (torch.nn.Identity(), {"target": "sm90"}, "target applies to specs and meta layers"),
        (torch.nn.Identity(), {"backend": "triton"}, "backend applies to specs"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gp.warm_up(model, **options)
