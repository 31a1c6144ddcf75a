"""The values of the latent attention kernels, and their machine code."""

import pytest
import torch

import glowplug as gp
from glowplug.errors import NoBackendError
from glowplug.ops.limits import Limits
from tests.backends.triton.test_machine_code import machine_code
from tests.latent import LatentBatch
from tests.support import BF16, FP8, FP16, assert_rows_close

full, slow, simulated = pytest.mark.full, pytest.mark.slow, pytest.mark.simulated
ALL_TARGETS = ("sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "sm121")
# (new tokens, length) of each sequence. The lengths are on both sides of the edges of tiles.
BATCHES = {
    "split": [(1, 257), (1, 64)],
    "decode": [(1, 1), (1, 0), (1, 31), (0, 9), (1, 33), (1, 65)],
    "verify": [(3, 129), (2, 1)],
    "mixed": [(1, 130), (9, 70), (0, 0), (2, 33), (10, 8)],
    "chunk": [(13, 97)],
}
LAYERS = {
    "small": ((5, 48, 16), {"page_size": 16, "dtype": FP16}),
    "small-fp8": ((20, 96, 32), {"page_size": 24, "kv_dtype": FP8, "k_scale": 0.6}),
    "smallest": ((1, 8, 8), {"page_size": 1, "dtype": FP16}),
    "odd": ((33, 40, 24), {"page_size": 7}),
    "deepseek": ((16, 512, 64), {}),
    "deepseek-fp8": ((16, 512, 64), {"kv_dtype": FP8, "k_scale": 1.7}),
    "20-heads": ((20, 512, 64), {"page_size": 16, "dtype": FP16, "kv_dtype": FP8}),
    "72-heads": ((72, 512, 64), {"page_size": 128}),
}
_QUICK = {
    ("small", "mixed", "sm120"): (simulated,),
    ("small", "decode", "sm120"): (),
    ("small-fp8", "verify", "sm120"): (),
    ("deepseek", "split", "sm90"): (simulated,),
    ("deepseek", "chunk", "sm90"): (slow,),
    ("deepseek-fp8", "split", "sm120"): (slow,),
}


def latent(name, device, gain=1):
    sizes, options = LAYERS[name]
    scale = gain * 2 * sum(sizes[1:]) ** -0.5
    return gp.LatentAttention(*sizes, scale=scale, **options, device=device, backend="triton")


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "kind", "target"),
    [
        pytest.param(name, kind, target, marks=_QUICK.get((name, kind, target), full))
        for name in LAYERS
        for kind in BATCHES
        for target in ("sm90", "sm120")
    ],
)
def test_values(device, name, kind):
    layer = latent(name, device)
    width = max(40, 300 // layer.spec.page_size)
    batch = LatentBatch.make(layer, BATCHES[kind], padding=2, width=width)
    longest = max(new for new, _ in BATCHES[kind])
    assert_rows_close(layer(*batch.on(device), longest), batch.expected)


@pytest.mark.kernel
def test_strided_inputs_and_queries_beyond_float16(device):
    layer = latent("small-fp8", device)
    batch = LatentBatch.make(layer, [(1, 40), (1, 7)])
    q, cache, table, lengths, starts = batch.on(device)
    # The same scores, from queries that float16 cannot hold.
    layer = latent("small-fp8", device, gain=2**-20)
    q = (q * 2**20).transpose(0, 1).contiguous().transpose(0, 1)
    with pytest.raises(ValueError, match="pages are contiguous"):
        layer(q, torch.stack([cache, cache], dim=2)[:, :, 1], table, lengths, starts, 1)
    cache = torch.stack([cache, cache], dim=1)[:, 1]
    out = layer(q, cache, table.T.contiguous().T, lengths, starts, 1)
    assert_rows_close(out, batch.expected)


@pytest.mark.kernel
@pytest.mark.may_race
@pytest.mark.parametrize("longest", [1, pytest.param(4, marks=full), pytest.param(12, marks=slow)])
def test_garbage_metadata_stays_within_the_tensors(device, longest):
    """The interpreter and the simulator check every address."""
    layer = latent("small", device)
    q, cache, table, _, _ = LatentBatch.make(layer, [(4, 40)] * 3, width=9).on(device)
    table[0], table[1] = -5, 2**31 - 1
    lengths = table.new_tensor([2**31 - 1, 100, -(2**31)])
    for starts in [0, 1, 2, 3], [-3, 2**31 - 1, 5, -(2**31)], [11, 12, 0, 12]:
        out = layer(q, cache, table, lengths, table.new_tensor(starts), longest)
        assert out.shape == (12, 5, 48)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "index_dtype"),
    [
        ("small", torch.int32),
        pytest.param("small-fp8", torch.int64, marks=simulated),
        pytest.param("deepseek", torch.int64, marks=full),
        pytest.param("deepseek-fp8", torch.int32, marks=full),
    ],
)
def test_the_write_fills_only_its_slots(device, name, index_dtype):
    layer = latent(name, device)
    spec = layer.spec
    entries = (300 * torch.randn(6, spec.key_dim)).to(spec.dtype)
    slots = [2 * spec.page_size - 1, -1, 0, 2 * spec.page_size, spec.page_size, 2**31 - 1]
    cache = torch.ones(2, spec.page_size, spec.key_dim).to(device, spec.kv_dtype)
    parts = entries.to(device).split([spec.latent_dim, spec.rope_dim], dim=1)
    layer.write(*parts, cache, torch.tensor(slots, dtype=index_dtype, device=device))

    if spec.fp8_cache:
        entries = (entries.float() / layer.k_scale.cpu()).clamp(-448, 448).to(FP8)
    expected = torch.ones(2 * spec.page_size, spec.key_dim)
    expected[slots[::2]] = entries.float()[::2]
    assert torch.equal(cache.float().flatten(0, 1).cpu(), expected)


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ((1024, 64), {}, "latent_dim that is a multiple of 8 and at most 512; it is 1024"),
        ((512, 8), {"kv_dtype": FP8}, "rope_dim that is a multiple of 16"),
        ((512, 64), {"kv_dtype": FP16, "dtype": BF16}, "a cache in FP8 or the queries' bfloat16"),
        ((512, 64), {"page_size": 512}, "pages of at most 256"),
    ],
)
def test_a_refusal_gives_its_reason(sizes, options, reason):
    spec = gp.LatentAttentionSpec(16, *sizes, scale=0.1, **options)
    with pytest.raises(NoBackendError, match=reason):
        gp.select(spec, "sm90", "triton")


def _machine_code_cases():
    quick = {("sm120", 16, None, 64), ("sm90", 128, None, 64)}
    for target in ALL_TARGETS:
        for heads, page_size in (16, 64), (16, 16), (20, 64), (20, 16), (128, 64):
            for kv_dtype in (None,) if target in ("sm80", "sm86") else (None, "fp8"):
                case = target, heads, kv_dtype, page_size
                yield pytest.param(*case, marks=slow if case in quick else full)


@pytest.mark.triton_version
@pytest.mark.parametrize(("target", "heads", "kv_dtype", "page_size"), list(_machine_code_cases()))
def test_every_binary_fits_and_keeps_its_loop_in_registers(target, heads, kv_dtype, page_size):
    spec = gp.LatentAttentionSpec(heads, 512, 64, scale=0.1, kv_dtype=kv_dtype, page_size=page_size)
    for binary in dict.fromkeys(gp.select(spec, target, "triton").plan.binaries(Limits())):
        # Building raises for a binary that needs too much shared memory.
        _, code = machine_code(binary, target)
        assert not code.loop_spills, binary
        assert code.spill_bytes <= 128, binary
        assert not code.hazards, binary
        assert not code.before_grid_wait, binary
        if "BLOCK_M" not in binary.constants:
            continue
        instruction = "HGMMA" if binary.constants["BLOCK_M"] >= 64 else "HMMA"
        assert code.mma
        assert all(each.startswith(instruction) for each in code.mma), binary
        # The cache comes in through the pipeline, and only once for both products.
        copied = sum(opcode.startswith("LDGSTS") for opcode in code.main_loop) * 16 * 32
        tile_bytes = binary.constants["BLOCK_N"] * spec.key_dim * spec.kv_dtype.itemsize
        assert tile_bytes <= copied * binary.warps < 1.2 * tile_bytes, binary
