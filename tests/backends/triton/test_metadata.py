"""Lengths, offsets, page ids, slots and expert ids stay on the device, so they may be anything.

The interpreter and the simulator refuse every access outside a launch's tensors.
"""

import math
import random

import pytest
import torch

import glowplug as gp
from glowplug.backends.triton.kernels.buckets import ENTER_BUCKET, LEAVE_BUCKET
from glowplug.jit.runtime import runtime_for
from glowplug.ops import moe
from tests.backends.triton.cases import marked
from tests.simulator.outputs import allowing_unwritten_outputs
from tests.support import BF16, Batch, assert_rows_close, experts, pairwise, uneven

pytestmark = [pytest.mark.kernel, pytest.mark.may_race]

SEEDS = range(6)
backends = pytest.mark.parametrize("backend", ["triton", "torch"])


@backends
@pytest.mark.parametrize("filler", [-1, 0])
@pytest.mark.parametrize(
    "sequences",
    [
        [(1, 600), (1, 9)],
        [(0, 0), (0, 3), (5, 600), (2, 2)],
        [(0, 0), (70, 90), (1, 600), (30, 30)],
    ],
    ids=["decode", "verify", "prefill"],
)
def test_offsets_may_be_padded_as_engines_pad_them(device, backend, sequences, filler):
    layer = gp.PagedAttention(4, 2, 64, device=device, backend=backend)
    batch = Batch.make(layer.spec, [*sequences, *[(0, 0)] * 6], padding=3)
    expected = batch.expected(layer)
    batch.cu_seqlens_q[len(sequences) + 1 :] = filler
    out = layer(*batch.on(device), max_query_len=max(new for new, _ in sequences))
    assert_rows_close(out, expected)
    assert not out[-3:].any()
    assert torch.equal(batch.expected(layer), expected)


def seeded(*axes, simulated):
    """Add a seed to every combination. `make test` takes the first two seeds.

    simulated: the cases of the simulator's quick subset, with their seeds.
    """
    cases = pairwise(*axes, SEEDS, quick=lambda *case: case[-1] < 2)
    return marked(cases, variants=lambda *_: False, simulated=simulated)


def spoil(tensor, generator, limit, share=0.4):
    """Replace some entries, by values around 0, around `limit` and at the ends of their type."""
    ends = torch.iinfo(tensor.dtype)
    edges = [ends.min, ends.min + 1, ends.max - 1, ends.max, 2**30, -(2**30), -1, 0, 1]
    edges += [limit - 1, limit, limit + 1]
    if tensor.dtype == torch.int64:
        edges += [2**31, 2**32, 2**32 + 1, -(2**32)]
    flat = tensor.view(-1)
    for index in generator.sample(range(len(flat)), max(1, round(share * len(flat)))):
        anything = generator.randint(ends.min, ends.max)
        nearby = generator.randint(-limit, 2 * limit)
        flat[index] = generator.choice([generator.choice(edges), anything, nearby])


def spoil_batch(batch, generator):
    """Spoil the lengths and pages of every sequence but the first."""
    pages, page_size = batch.k_cache.shape[:2]
    spoil(batch.page_table[1:], generator, pages)
    spoil(batch.seq_lens[1:], generator, batch.page_table.shape[1] * page_size)


def random_batch(spec, generator, longest):
    counts = [longest, *(generator.randint(0, longest) for _ in range(3))]
    sequences = [(new, new + generator.randint(0, 100)) for new in counts]
    # A table this wide makes decode split its keys.
    return Batch.make(spec, sequences, padding=2, width=520 // spec.page_size + 1)


@pytest.mark.parametrize(
    ("backend", "longest", "layout", "seed"),
    seeded(
        ("triton", "torch"),
        (1, 12, 70),
        ("large pages", "small pages and a window"),
        simulated=[("triton", 1, "large pages", 0), ("triton", 70, "large pages", 0)],
    ),
)
def test_attention_stays_within_its_tensors(device, backend, longest, layout, seed):
    options = {"page_size": 64} if layout == "large pages" else {"page_size": 16, "window": 50}
    layer = gp.PagedAttention(2, 1, 64, device=device, backend=backend, **options)
    generator = random.Random(f"{longest} {layout} {seed}")
    batch = random_batch(layer.spec, generator, longest)
    expected = batch.expected(layer)[:longest]
    spoil_batch(batch, generator)
    assert_rows_close(layer(*batch.on(device), max_query_len=longest)[:longest], expected)

    # Sequences may now overlap or pass `max_query_len`, so no value is defined, and a row may
    # belong to no program.
    spoil(batch.cu_seqlens_q, generator, len(batch.q))
    inputs = batch.on(device)
    before = [tensor.clone() for tensor in inputs]
    with allowing_unwritten_outputs():
        layer(*inputs, max_query_len=longest)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("backend", "dtype", "seed"),
    seeded(("triton", "torch"), (torch.int32, torch.int64), simulated=[("triton", torch.int64, 0)]),
)
def test_a_write_reaches_only_slots_of_the_cache(device, backend, dtype, seed):
    layer = gp.PagedAttention(2, 1, 64, page_size=16, device=device, backend=backend)
    slots = torch.randperm(48)[:24].to(dtype)
    spoil(slots, random.Random(seed), 48)
    # The caches are the middle three pages.
    memory = torch.zeros(2, 5, 16, 1, 64, dtype=BF16, device=device)
    ones = torch.ones(len(slots), 1, 64, dtype=BF16, device=device)
    layer.write(ones, ones, *memory[:, 1:4], slots.to(device))
    expected = torch.zeros(2, 80, 64, dtype=BF16)
    expected[:, [16 + slot for slot in slots.tolist() if 0 <= slot < 48]] = 1
    assert torch.equal(memory.view(2, 80, 64).cpu(), expected)


@pytest.mark.parametrize(
    ("backend", "tokens", "dtype", "expert_map", "seed"),
    seeded(
        ("triton", "torch"),
        (2, 70),
        (torch.int32, torch.int64),
        (None, (2, -1, 0, -1, 1)),
        simulated=[("triton", 70, torch.int64, (2, -1, 0, -1, 1), 0)],
    ),
)
@pytest.mark.triton_version
def test_moe_skips_every_id_that_names_no_expert(device, backend, tokens, dtype, expert_map, seed):
    # With stored input scales, the quantizer looks up experts too.
    weights = experts("fp8_tensor", 3, 64, 32, calibrated=True)
    options = {"top_k": 2, "activations": "quantized", "expert_map": expert_map}
    layer = gp.MoE(*(w.to(device) for w in weights), backend=backend, **options)
    named = 3 if expert_map is None else len(expert_map)
    ids = torch.randint(named, (tokens, 2), dtype=dtype)
    spoil(ids, random.Random(seed), named)
    x, scores = uneven(tokens, 64, dtype=BF16), torch.rand(tokens, 2) + 0.1
    y = layer(x.to(device), ids.to(device), scores.to(device))
    local = expert_map and torch.tensor(expert_map)
    expected = moe.reference(x, *weights, ids, scores, quantized=True, expert_map=local)
    # As in every test of quantized MoE, a hidden value may round the other way.
    assert_rows_close(y, expected, 0.15)


@pytest.mark.parametrize(("longest", "seed"), seeded((1, 30), simulated=[(1, 0)]))
def test_b12x_is_given_only_sound_metadata(device, longest, seed):
    spec, generator = gp.AttentionSpec(2, 1, 64), random.Random(f"{longest} {seed}")
    batch = random_batch(spec, generator, longest)
    spoil_batch(batch, generator)
    spoil(batch.cu_seqlens_q, generator, len(batch.q))
    q, _, v_cache, table, lens, starts = batch.on(device)
    tokens, (seqs, width), pages, max_keys = len(q), table.shape, len(v_cache), table.shape[1] * 64
    decode, launch, index = longest == 1, runtime_for(device).launch, torch.int32
    rows_dtype = BF16 if decode else None
    metadata = ("table_ptr", "lens_ptr", "starts_ptr")
    enter = ENTER_BUCKET.binary(
        **dict.fromkeys([*metadata, *(f"new_{name}" for name in metadata)], index),
        **dict.fromkeys(("q_ptr", "new_q_ptr"), rows_dtype),
        v_ptr=BF16,
        GROUP=2,
        HEAD_DIM=64,
        PAGE_SIZE=64,
        warps=4,
    )
    new_table, new_lens, new_starts = (table.new_empty(size) for size in ((8, 16), 8, 9))
    rows = q.new_empty((8, 2, 64)) if decode else None
    launch(
        enter,
        (8, 1, 1),
        table,
        lens,
        starts,
        q if decode else None,
        v_cache,
        new_table,
        new_lens,
        new_starts,
        rows,
        0,
        tokens,
        seqs,
        pages,
        max_keys,
        max_keys,
        16,
        1,
        width,
        *q.stride()[:2],
    )
    assert 0 <= new_table.min() <= new_table.max() < pages
    assert 0 <= new_lens.min() <= new_lens.max() <= max_keys
    assert new_starts.tolist() == sorted(new_starts.tolist())
    assert 0 <= new_starts[0] <= new_starts[-1] <= (8 if decode else tokens)

    leave = LEAVE_BUCKET.binary(
        rows_ptr=rows_dtype,
        out_ptr=BF16,
        **dict.fromkeys(("rows_lse_ptr", "out_lse_ptr", "sinks_ptr"), torch.float32),
        lens_ptr=index,
        starts_ptr=index,
        warps=4,
    )
    out = torch.ones_like(q)
    rows_lse = q.new_ones((2, 8 if decode else tokens), dtype=torch.float32).T
    lse, sinks = rows_lse.new_full((tokens, 2), torch.nan), rows_lse.new_full((2,), 5)
    pointers = rows, rows_lse, out, lse, sinks, lens, starts
    launch(leave, (tokens, 1, 1), *pointers, seqs, max_keys, 128, 2, *rows_lse.stride())
    assert set(lse.exp().round().flatten().tolist()) <= {0, 2, round(math.exp(5))}
    assert out.isfinite().all()
