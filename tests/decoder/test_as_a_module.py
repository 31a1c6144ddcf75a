"""A fused `DecoderBlock` is copied, cast and given other back ends, as any module is."""

import copy
import io
from dataclasses import replace
from weakref import WeakSet

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.backends.base import Refusal
from glowplug.backends.triton import TritonBackend
from glowplug.backends.triton.attention import TritonAttention
from glowplug.backends.triton.gemm import TritonGemm
from glowplug.backends.triton.moe import TritonMoe
from glowplug.backends.triton.tables import load_table
from glowplug.decoder import DecoderBlock, Residual
from glowplug.extend import unregister_backend
from glowplug.ops.block import Branch, Norm
from tests.decoder.support import (
    DESIGNS,
    Stack,
    make_block,
    modules_of,
    random_sequences,
    run_in_steps,
)
from tests.decoder.test_on_kernels import assert_matches_oracle
from tests.support import FP16, weight

pytestmark = pytest.mark.kernel

# The interpreter takes less time over fewer heads.
SMALL = {"hidden": 128, "heads": 1, "kv_heads": 1, "width": 128}
DENSE = replace(DESIGNS["llama"], **SMALL)
SPARSE = replace(DESIGNS["qwen3-moe"], **SMALL)
STEPS = [(2,)]


def test_copies_run_fused_on_weights_of_their_own(device):
    block = make_block(DENSE, "triton", device)
    sequences = random_sequences(DENSE, STEPS)
    (expected,) = run_in_steps(DENSE, [block], None, sequences, STEPS)
    file = io.BytesIO()
    torch.save(block, file)
    file.seek(0)
    copies = copy.deepcopy(block), torch.load(file, weights_only=False)
    block.mlp_norm.weight.zero_()
    block.down.weight_values.zero_()
    for same in copies:
        assert same.why_unfused() is None
        assert torch.equal(run_in_steps(DENSE, [same], None, sequences, STEPS)[0], expected)


def test_a_cast_selects_kernels_for_the_new_dtype(device):
    block = make_block(DENSE, "triton", device)
    assert block.why_unfused() is None
    block.to(FP16)
    assert block.why_unfused() is None
    assert_matches_oracle(replace(DENSE, dtype=FP16), [block], device, STEPS)


def test_autocast_does_not_change_what_torchs_layers_hand_to_the_kernels(device):
    down = gp.Linear(weight("bf16", 128, 128).to(device), backend="torch")
    block = DecoderBlock(DENSE.features, **modules_of(DENSE, "triton", device) | {"down": down})
    stack = Stack(DENSE, [block], None, num_seqs=1, max_len=16)
    inputs = torch.randn(1, DENSE.hidden).to(device, DENSE.dtype), *stack.describe([1])
    expected = stack.run(*inputs)
    with torch.autocast(device.type, FP16):
        assert torch.equal(stack.run(*inputs), expected)


@pytest.mark.parametrize("base", [TritonGemm, TritonAttention, TritonMoe])
def test_a_users_back_end_gets_its_calls(base, device, monkeypatch):
    """Its plan derives from Triton's, whose kernels the block would otherwise launch itself."""
    calls = []

    class Counting(base):
        def run(self, *arguments):
            calls.append(self.spec)
            return super().run(*arguments)

    class Mine(TritonBackend):
        def plan(self, spec, runtime):
            if type(super().plan(spec, runtime)) is not base:
                raise Refusal("it is another op")
            return Counting(spec, runtime, load_table(runtime.target.arch))

    # Layers that other tests have left alive must not move to this back end.
    monkeypatch.setattr("glowplug.layers.base._bound_layers", WeakSet())
    gp.register_backend("mine", Mine())
    try:
        block = make_block(SPARSE, ("mine", "triton"), device)
        assert block.why_unfused() is None
        assert_matches_oracle(SPARSE, [block], device, STEPS)
        assert calls == [layer.spec for layer in block.layers() if layer.backend == "mine"] != []
    finally:
        unregister_backend("mine")


def test_a_norm_of_another_size_is_refused_and_not_read_past_its_end(device):
    block = make_block(DENSE, "triton", device)
    stack = Stack(DENSE, [block], None, num_seqs=1, max_len=16)
    x = torch.randn(1, DENSE.hidden).to(device, DENSE.dtype)
    inputs = *stack.caches[0], *stack.describe([1])
    short = nn.RMSNorm(8, dtype=DENSE.dtype, device=device)

    pending = Branch(x[None], Norm(short.weight, "rms", 1e-6))
    with pytest.raises(ValueError, match=r"residual.pending.norm must be \[128\]"):
        block(Residual(x, pending), *inputs)
    block.mlp_norm = short
    with pytest.raises(ValueError, match=r"mlp_norm must be \[128\]"):
        block(Residual(x), *inputs)
    assert stack.caches.isnan().all()
