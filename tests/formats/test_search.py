"""`method="search"`, against a brute-force oracle."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.formats import FORMATS, quantizer
from glowplug.formats.search import E2M1, E4M3, best_scales
from tests.formats import search_oracle as oracle
from tests.formats.test_formats import same_bits
from tests.support import pairwise, uneven

SEARCHED = list(oracle.BLOCKS)
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
KINDS = ["usual", "tiny", "huge", "ties"]


def hard_weight(kind, dtype, rows=12, columns=160):
    """Heavy tails, with a zero block, a zero row, a row of tiny weights and an outlier."""
    dense = torch.randn(rows, columns).double() * torch.randn(rows, columns).exp()
    if kind == "ties":
        # Many of these lie halfway between two codes, and many candidates have equal errors.
        dense = torch.randint(-24, 25, (rows, columns)).double() / 4
        dense[3] = 3.0
    else:
        dense[3, 70] = 2 * dense.abs().max()
    dense[0, :32] = 0
    dense[1] = 0
    dense[2] *= 2**-17
    info = torch.finfo(dtype)
    if kind == "tiny":
        dense *= info.tiny * 2.0 ** torch.linspace(-8, 12, rows).round()[:, None]
    elif kind == "huge":
        dense = (dense / 8).clamp(-1, 1) * info.max
    return dense.to(dtype)


def block_errors(form, decoded, dense):
    squares = (decoded.double() - dense.double()).square()
    return torch.stack([squares[index].sum() for index in oracle.blocks_of(form, dense.shape)])


@pytest.mark.parametrize(("form", "dtype", "kind"), pairwise(SEARCHED, DTYPES, KINDS))
def test_every_block_is_the_oracles_and_no_worse_than_by_max(form, dtype, kind):
    dense = hard_weight(kind, dtype)
    weight = gp.quantize(dense, form, method="search")
    weight.check_scales()
    decoded = weight.dequantize()
    assert decoded.abs().max() <= torch.finfo(dtype).max * (1 + 2**-22)
    assert torch.equal(decoded, oracle.search(form, dense))
    by_max = gp.quantize(dense, form).dequantize()
    assert (block_errors(form, decoded, dense) <= block_errors(form, by_max, dense)).all()


@pytest.mark.parametrize("form", SEARCHED)
def test_the_float32_sum_finds_the_least_exact_error(form):
    rows = 130 if form == "fp8_block" else 8
    dense = hard_weight("usual", torch.float32, rows)
    found = block_errors(form, gp.quantize(dense, form, method="search").dequantize(), dense)
    least = block_errors(form, oracle.search(form, dense, oracle.exact_error), dense)
    assert (found <= least * (1 + 2**-15)).all()


@pytest.mark.parametrize("form", ["fp8_channel", "fp8_block"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (3, 33), (2, 129)])
def test_ragged_blocks(form, shape):
    dense = torch.randn(shape)
    decoded = gp.quantize(dense, form, method="search").dequantize()
    assert torch.equal(decoded, oracle.search(form, dense))


@pytest.mark.parametrize(("form", "share"), [("nvfp4", 0.8), ("mxfp4", 0.98), ("fp8_channel", 0.9)])
def test_the_error_is_clearly_lower(form, share):
    dense = torch.randn(256, 128)
    by_max, by_search = (
        (gp.quantize(dense, form, method=method).dequantize() - dense).square().sum()
        for method in ("max", "search")
    )
    assert by_search < share * by_max


@pytest.mark.parametrize(("codes", "table"), [(E2M1, oracle.FP4_CODES), (E4M3, oracle.FP8_CODES)])
def test_rounding_at_and_beside_every_tie(codes, table):
    values = torch.from_numpy(table)
    ties = (values[1:] + values[:-1]) / 2
    beside = [ties.nextafter(torch.tensor(side)) for side in (0.0, torch.inf)]
    numbers = torch.cat([values, ties, *beside, torch.tensor([1e-45, 1e30, torch.inf])])
    expected = values[oracle.nearest(table, numbers.numpy())]
    assert torch.equal(codes.round_(numbers.clone()), expected)


@pytest.mark.parametrize(
    ("multipliers", "winner"),
    [
        # All but 5 hold 12 exactly.
        ([5.0, 4.0, 3.0, 2.0], 1),
        ([5.0, 5.0, 2.0, 4.0], 2),
        ([3.0, 2.0, 4.0, 6.0], 0),
        # Both are clipped. The second is better, but by less than rounding could account for.
        ([1.0, 1 + 2**-20], 0),
        ([1.0, 1 + 2**-14], 1),
    ],
)
def test_ties_go_to_the_earliest_candidate(multipliers, winner):
    block, labels = torch.full((1, 16), 12.0), torch.arange(len(multipliers))[:, None]
    best = best_scales(block, labels, torch.tensor(multipliers)[:, None], E2M1, torch.float32)
    assert best.tolist() == [winner]


def test_the_best_candidate_is_out_if_it_overflows_the_weights_dtype():
    row = torch.full((1, 64), 50176.0)
    row[0, 0] = 65504
    as_float32, as_float16 = (
        gp.quantize(row.to(dtype), "fp8_channel", method="search").dequantize().max()
        for dtype in (torch.float32, torch.float16)
    )
    assert as_float16 <= 65504 < as_float32


@pytest.mark.parametrize("form", SEARCHED)
@pytest.mark.parametrize("shape", [(130, 160), (3, 5, 32)])
def test_chunks_and_strides_change_no_bit(form, shape, monkeypatch):
    dense = uneven(*shape)
    before = dense.clone()
    whole = gp.quantize(dense, form, method="search")
    monkeypatch.setattr(quantizer, "_CHUNK_WEIGHTS", (shape[-1] * 4,) * 2)
    in_chunks = gp.quantize(dense.mT.contiguous().mT, form, method="search")
    assert same_bits(whole.tensors(), in_chunks.tensors())
    assert torch.equal(dense, before)


@pytest.mark.full
@pytest.mark.parametrize("form", SEARCHED)
def test_threads_change_no_bit(form):
    dense, threads = uneven(3, 70016), torch.get_num_threads()
    results = []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(gp.quantize(dense, form, method="search").tensors())
    finally:
        torch.set_num_threads(threads)
    assert same_bits(*results)


class Operators(TorchDispatchMode):
    """Records the host's reads, and the largest float32 result."""

    def __init__(self):
        super().__init__()
        self.host_reads, self.largest = 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.host_reads += any(word in str(operator) for word in ("_local_scalar", "nonzero"))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("form", SEARCHED)
def test_temporaries_are_of_a_chunks_size_and_only_the_check_reads(form, monkeypatch):
    monkeypatch.setattr(quantizer, "_CHUNK_WEIGHTS", (128 * 128,) * 2)
    dense = uneven(3 * 128, 128, dtype=torch.bfloat16)
    with Operators() as seen:
        gp.quantize(dense, form, method="search")
    assert (seen.host_reads, seen.largest) == (1, 128 * 128)


@pytest.mark.parametrize("form", ["nvfp4", "fp8_tensor"])
def test_a_shared_global_scale_is_that_of_max(form):
    parts = [torch.randn(2, 8, 32), 50 * torch.randn(2, 8, 32)]
    searched = gp.quantize(parts, form, method="search")
    for found, by_max in zip(searched, gp.quantize(parts, form), strict=True):
        assert torch.equal(found.global_scale, by_max.global_scale)
        assert same_bits(found.tensors(), by_max.tensors()) == (form == "fp8_tensor")


@pytest.mark.parametrize("form", FORMATS)
def test_a_weight_keeps_its_method(form):
    dense = torch.randn(2, 8, 32)
    weight, by_max = gp.quantize(dense, form, method="Search"), gp.quantize(dense, form)
    derived = [
        weight.to("meta"),
        weight[0].rows(slice(1, 3)).columns(slice(None)),
        gp.QuantizedWeight.cat([by_max, weight]),
        gp.QuantizedWeight.stack([weight[0], weight[1]]),
        gp.quantize(dense.to("meta"), form, method="search"),
        quantizer.empty_weight(form, dense.shape, dense.dtype, dense.device, method="search"),
    ]
    assert {each.method for each in derived} == {"search"}
    assert by_max.method == gp.QuantizedWeight.cat([by_max, by_max]).method == "max"


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"unknown method 'gptq'.*max, search"):
        gp.quantize(torch.ones(1, 32), "nvfp4", method="gptq")
    with pytest.raises(ValueError, match="unknown method 'mse'"):
        gp.QuantizedWeight("bf16", torch.ones(1, 32), method="mse")
    with pytest.raises(ValueError, match="NaN or infinity"):
        gp.quantize(torch.full((1, 32), torch.nan), "mxfp4", method="search")
