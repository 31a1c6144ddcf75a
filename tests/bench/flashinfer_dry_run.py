"""Run the FlashInfer peers through FlashInfer's Python code, down to its C++ modules."""

import json
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from glowplug.backends.b12x.dry_run import disguise_host_tensors
from glowplug.bench.peers.flashinfer import PEERS
from glowplug.formats import get_format
from glowplug.ops import attention
from glowplug.target import Target
from tests.backends.b12x.references import follow, nvfp4_matrix
from tests.bench.b12x_flashinfer_support import find, rehearse
from tests.bench.test_flashinfer_peer import NAME, REFUSED, TAKEN

launches = []


def compiled_module(_):
    module = MagicMock()
    runner = module.init.return_value
    runner.get_workspace_size.return_value = 1024
    # Only the entry points that launch a product or an attention.
    for entry in (
        module.paged_run,
        module.fp4_gemm,
        module.gemm_fp8_nt_groupwise,
        runner.run_gemm,
        runner.run_moe,
    ):
        entry.side_effect = lambda *args: launches.append(args)
    return module


def remove_the_driver(target):
    # cuDNN cannot plan without a GPU. FlashInfer then takes its own kernels.
    sys.modules["cudnn"] = None
    import flashinfer
    from cutlass import cute
    from flashinfer.jit.core import JitSpec

    disguise_host_tensors()
    major, minor = divmod(target.arch, 10)
    card = SimpleNamespace(
        name=target.name,
        major=major,
        minor=minor,
        multi_processor_count=target.sm_count,
        shared_memory_per_block_optin=target.shared_bytes,
    )
    torch.cuda.is_available = lambda: True
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    torch.cuda.device = torch.cuda.use_mem_pool = lambda *_, **__: nullcontext()
    torch.cuda.Event = torch.cuda.MemPool = torch.cuda.current_stream = MagicMock()
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    JitSpec.build_and_load = compiled_module
    compile_cute = cute.compile

    def compile_only(*args, **kwargs):
        compile_cute(*args, **kwargs)
        return lambda *args: launches.append(args)

    cute.compile = compile_only
    # There is nothing to time.
    flashinfer.autotune = partial(flashinfer.autotune, tune_mode=False)


def fill_attention(wrapper, as_prefill):
    """`as_prefill` brings the positional arguments of `plan` to the form that prefill has."""
    plans = {}

    def plan(_, self, *args, sm_scale, causal=False, **dtypes):
        assert self._kv_layout == "NHD"
        plans[self] = (*as_prefill(*args), sm_scale, causal)

    def run(y, self, q, caches, **_):
        cu_seqlens_q, starts, pages, last, *shape, scale, causal = plans[self]
        assert shape == [q.shape[1], caches[0].shape[2], q.shape[2], caches[0].shape[1]]
        assert causal or len(q) == len(last)
        assert {t.dtype for t in (cu_seqlens_q, starts, pages, last)} == {torch.int32}
        table = torch.stack(pages.split(starts.diff().tolist()))
        lengths = (starts.diff() - 1) * shape[-1] + last
        y.copy_(attention.reference(q, *caches, table, lengths, cu_seqlens_q, scale))

    follow(wrapper, "plan", plan)
    follow(wrapper, "run", run)


def fill_outputs():
    import flashinfer
    from b12x.moe._shared.kernels.reference import moe_reference_nvfp4
    from flashinfer.trace.templates import gemm, moe

    def nvfp4(y, x, w, x_scales, w_scales, alpha, **_):
        assert w.T.is_contiguous()
        assert w_scales.T.is_contiguous()
        y.copy_(nvfp4_matrix(x, x_scales) @ nvfp4_matrix(w.T, w_scales.T).T * alpha)

    def hopper(y, x, w, **kwargs):
        # The kernel quantizes `x`, which its reference leaves out.
        x = get_format("fp8_block").round_activations(x, None)
        y.copy_(gemm._fp8_blockscale_gemm_sm90_reference(x, w, **kwargs))

    def groupwise(y, *args, scale_major_mode, **_):
        assert scale_major_mode == "K"
        assert len(y) % 4 == 0
        assert all(tensor.is_contiguous() for tensor in args)
        y.copy_(gemm._gemm_fp8_nt_groupwise_reference(*args))

    def experts(_, x, ids, scores, w1, w2, *, quant_scales, output, **options):
        if w1.dtype == torch.int64:
            # The order and dtypes are those that its C++ binding reads.
            a1, s1, alpha1, a2, s2, alpha2 = quant_scales
            assert s1.dtype == s2.dtype == torch.int32
            w1, s1, w2, s2 = (tensor.view(torch.uint8) for tensor in (w1, s1, w2, s2))
            sizes = len(w1), x.shape[1], w1.shape[1] // 2
            weights = w1, s1, alpha1, w2, s2, alpha2
            return output.copy_(moe_reference_nvfp4(x, *weights, a1, a2, ids, scores, *sizes))
        if options["use_deepseek_fp8_block_scale"]:
            block = torch.ones(1, 128, 128)
            w1, w2 = (
                w.float() * torch.kron(s, block)
                for w, s in zip((w1, w2), quant_scales, strict=True)
            )
        return output.copy_(moe._cutlass_fused_moe_reference(x, ids, scores, w1, w2))

    follow(flashinfer, "mm_fp4", nvfp4)
    follow(flashinfer.gemm, "fp8_blockscale_gemm_sm90", hopper)
    follow(flashinfer.gemm, "gemm_fp8_nt_groupwise", groupwise)
    follow(flashinfer.fused_moe, "cutlass_fused_moe", experts)
    fill_attention(flashinfer.BatchPrefillWithPagedKVCacheWrapper, lambda *args: args)
    fill_attention(
        flashinfer.BatchDecodeWithPagedKVCacheWrapper,
        lambda starts, *rest: (torch.arange(len(starts), dtype=torch.int32), starts, *rest),
    )


if __name__ == "__main__":
    path, card = sys.argv[1:]
    remove_the_driver(Target.parse(card))
    fill_outputs()
    outcomes = {
        key: rehearse(find(PEERS, NAME, case), case, launches)
        for key, (cards, case, *_) in (TAKEN | REFUSED).items()
        if card in cards
    }
    Path(path).write_text(json.dumps(outcomes))
