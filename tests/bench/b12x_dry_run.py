"""Run the b12x peers through b12x's host code and its compiler, for SM120."""

import gc
import json
import multiprocessing
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path

import torch
from b12x._lib import compile_plan, compile_pool, compiler, program_cache
from triton.compiler.compiler import CompiledKernel

from glowplug.bench.peers.b12x import PEERS
from tests.bench.b12x_flashinfer_support import (
    disguise_host_tensors,
    find,
    follow,
    nvfp4_matrix,
    rehearse,
)
from tests.bench.test_b12x_peer import REFUSED, TAKEN

launches, moe_weights = [], []


def launch(*args, **kwargs):
    launches.append(args)


def compiles():
    return compiler.compile_cache_info()["compile_misses"] + compile_pool._WORKER_TRITON_COMPILES


def remove_the_driver():
    # b12x's own compile workers have no GPU either, and describe their target with this.
    activity = multiprocessing.Array("q", 2)
    compile_pool._initialize_worker(0, (12, 0), "none", "RTX 5090", 170, 101376, 102400, activity)
    # It also replaces indexing, with a version for fake tensors.
    del torch.Tensor.__getitem__, torch.Tensor.__setitem__
    disguise_host_tensors()
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.stream = nullcontext
    program_cache.stack_limit_bytes = lambda: None

    wrap = compile_plan.CompiledCuTeProgram.__init__
    compile_plan.CompiledCuTeProgram.__init__ = lambda self, _, key: wrap(self, launch, key)

    def load_triton(kernel):
        kernel.function, kernel.n_regs, kernel.n_spills, kernel._run = 0, 0, 0, launch

    CompiledKernel._init_handles = load_triton

    from b12x.moe.fused_moe import _impl

    _impl._compiled_direct_micro_accepts_block_dim = lambda *_: True


def fill_outputs():
    from b12x.attention import paged
    from b12x.attention.paged.reference import paged_attention_reference
    from b12x.gemm import blockscaled
    from b12x.moe import fused_moe
    from b12x.moe._shared.kernels.reference import moe_reference_nvfp4

    def fp8(out, x, x_scales, w, w_scales, out_dtype):
        # b12x has no reference for this one.
        x = x.float() * x_scales.repeat_interleave(128, 1)
        out.copy_(x @ (w.float() * torch.kron(w_scales, torch.ones(128, 128))).T)

    def nvfp4(out, x, x_scales, w, w_scales, alpha, out_dtype):
        out.copy_(nvfp4_matrix(x, x_scales) @ nvfp4_matrix(w, w_scales).T * alpha)

    def a16(out, x, w, required_mode):
        assert (required_mode, w.global_scale_kind) == ("a16", "multiplier")
        scales = w.scale_mma.permute(5, 2, 4, 0, 1, 3)
        out.copy_(x.float() @ nvfp4_matrix(w.values, scales).T * w.global_scale)

    def attention(_, binding):
        b, held = binding, binding.scratch
        tables = held.page_table, held.cache_seqlens, held.cu_seqlens_q
        b.output.copy_(paged_attention_reference(b.q, b.k_cache, b.v_cache, *tables)[0])

    def moe(_, binding):
        b, e = binding, binding.experts
        assert e.plan.w13_layout == "w13", "the reference takes the up rows first"
        y = moe_reference_nvfp4(
            *(b.a, e.w1_fp4, e.w1_blockscale, e.w1_alphas, e.w2_fp4, e.w2_blockscale, e.w2_alphas),
            *(e.a1_gscale, e.a2_gscale, b.topk_ids, b.topk_weights, b.weight_E, b.k, b.n),
            quant_scale_math="micro" if b.implementation == "micro" else "dynamic_fast",
        )
        b.output.copy_(y)
        moe_weights.append(weakref.ref(e.w1_fp4))

    follow(blockscaled, "mm_block_fp8", fp8)
    follow(blockscaled, "mm_nvfp4", nvfp4)
    follow(blockscaled, "mm", a16)
    follow(paged, "run", attention)
    follow(fused_moe, "run", moe)


if __name__ == "__main__":
    remove_the_driver()
    fill_outputs()
    outcomes = {
        key: rehearse(find(PEERS, name, case), case, launches, compiles)
        for key, (name, case, *_) in (TAKEN | REFUSED).items()
    }
    launches.clear()
    gc.collect()
    outcomes["first weights freed"] = moe_weights[0]() is None
    Path(sys.argv[1]).write_text(json.dumps(outcomes))
