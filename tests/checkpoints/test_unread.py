"""Views of a tensor that is still in its file read just what they show."""

import mmap
import os
import random

import pytest
import torch
from safetensors.torch import save_file

from glowplug.checkpoints.share_source import ShareSource
from glowplug.checkpoints.sources import FileSource
from glowplug.checkpoints.unread import UnreadTensor, read_now


@pytest.fixture
def stored(tmp_path):
    """A tensor, its file, and a source that reads it."""
    whole, path = torch.randn(3, 700, 48), tmp_path / "model.safetensors"
    save_file({"before": torch.ones(5), "w": whole}, path)
    return whole, path, ShareSource(FileSource(path), validates_floats=True)


@pytest.fixture(params=["gathered", "one by one"])
def any_system(request, monkeypatch):
    if request.param == "one by one":
        monkeypatch.delattr(os, "memfd_create", raising=False)


VIEWS = {
    "all": lambda t: t,
    "experts": lambda t: t[1:],
    "rows": lambda t: t[:, 350:],
    "columns": lambda t: t[..., 36:],
    "transposed": lambda t: t.mT[2, 12:24],
    "every other row": lambda t: t[:, 1::2][:, 100:200],
    "bytes": lambda t: t.view(torch.uint8).unflatten(-1, (4, 48))[:, :, 1],
    "one of a split": lambda t: t.chunk(4, dim=-1)[1],
    "one number": lambda t: t[2, 699, 47],
    "nothing": lambda t: t[:, 700:],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_reads_only_itself(stored, any_system, name):
    whole, _, source = stored
    view, expected = VIEWS[name](source.read(["w"])["w"]), VIEWS[name](whole)
    assert source.bytes_read == 0
    assert torch.equal(view + 1, expected + 1)
    assert type(read_now(view)) is torch.Tensor
    assert source.bytes_read == expected.nbytes


def test_alternating_columns_come_from_one_read(stored):
    whole, _, source = stored
    tensor = source.read(["w"])["w"]
    for first in (24, 25):
        assert torch.equal(read_now(tensor[..., first::2]), whole[..., first::2])
    assert source.bytes_read == whole.nbytes // 2


def test_random_views_have_the_right_values(stored):
    whole, _, source = stored
    generator = random.Random(0)
    for _ in range(100):
        index = [
            slice(generator.randrange(size), generator.randint(1, size), generator.randint(1, 3))
            for size in whole.shape
        ]
        order = generator.sample(range(3), 3)
        view, expected = (t[*index].permute(order) for t in (source.read(["w"])["w"], whole))
        assert isinstance(view, UnreadTensor)
        assert torch.equal(view.expand(2, *view.shape), expected.expand(2, *view.shape))
        with torch.inference_mode():
            assert torch.equal(view.reshape(-1), expected.reshape(-1))


def test_an_unread_tensor_cannot_be_written_to(stored):
    with pytest.raises(RuntimeError, match="still in its file"):
        stored[2].read(["w"])["w"].zero_()


def test_short_rows_take_few_system_calls(stored, monkeypatch):
    calls, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: calls.append(args) or preadv(*args))
    read_now(stored[2].read(["w"])["w"][..., :12])
    assert 0 < len(calls) <= 3


def test_a_file_that_is_truncated_while_it_is_mapped_gives_an_error(stored, monkeypatch):
    _, path, source = stored
    map_file = mmap.mmap

    def map_and_truncate(*args, **kwargs):
        mapping = map_file(*args, **kwargs)
        os.truncate(path, 10_000)
        return mapping

    monkeypatch.setattr(mmap, "mmap", map_and_truncate)
    with pytest.raises(ValueError, match="has changed while it was being read"):
        read_now(source.read(["w"])["w"][..., :12])
