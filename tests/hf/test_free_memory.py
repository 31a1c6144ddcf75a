"""The KV cache grows into the memory that is really available. The GPU's answers are injected."""

from types import SimpleNamespace

import pytest
import torch

import glowplug as gp
from glowplug._util import resources

pages = pytest.importorskip("glowplug.hf.pages", exc_type=ImportError)

MIB = 2**20


@pytest.mark.parametrize(
    ("integrated", "host_bytes", "expected_bytes"),
    [(True, 800 * MIB, 400 * MIB), (False, 800 * MIB, 5 * MIB), (True, float("inf"), 5 * MIB)],
    ids=["page cache counts", "discrete GPU", "host memory unknown"],
)
def test_the_pool_takes_half_of_what_is_available(
    integrated, host_bytes, expected_bytes, monkeypatch
):
    card = SimpleNamespace(is_integrated=integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10 * MIB, 1000 * MIB))
    monkeypatch.setattr(resources, "spare_bytes", lambda: host_bytes)
    pool, reserved = pages.PagePool([gp.AttentionSpec(8, 8, 128)], torch.device("cuda"), None), []
    monkeypatch.setattr(pool, "reserve", reserved.append)
    pool.make_room(10**6)
    assert reserved == [expected_bytes // pool.page_bytes]
