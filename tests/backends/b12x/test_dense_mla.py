"""b12x's MLA, which we only hand out, passes its host code and compiles for SM120."""

import pytest
import torch

from glowplug.backends import b12x
from tests.backends.b12x.test_compiles import assert_built_for_sm120, nothing_compiles

pytestmark = [pytest.mark.dry_run_compiles, pytest.mark.full]

SEQS, HEADS, PAGE_SIZE, PAGES_PER_SEQ = 2, 16, 64, 4
# The absorbed form: a key has 512 compressed elements, which are also the value, and 64 with RoPE.
KEY_WIDTH, VALUE_WIDTH = 576, 512


def test_the_absorbed_form_is_planned_prepared_bound_and_run(record):
    from b12x.preparation import PreparationSession, PreparedCall

    mla = b12x.get_b12x_dense_mla()
    num_pages = SEQS * PAGES_PER_SEQ
    caps = mla.Caps(
        device="cuda:0",
        mode="decode",
        kv_dtype=torch.bfloat16,
        num_q_heads=HEADS,
        head_dim=KEY_WIDTH,
        v_head_dim=VALUE_WIDTH,
        page_size=PAGE_SIZE,
        max_total_q=SEQS,
        max_batch=SEQS,
        max_cache_tokens=PAGES_PER_SEQ * PAGE_SIZE,
        max_page_table_width=PAGES_PER_SEQ,
        num_cache_pages=num_pages,
    )
    tensors = {
        "q": torch.randn(SEQS, HEADS, KEY_WIDTH).bfloat16(),
        "kv_cache": torch.randn(num_pages, PAGE_SIZE, KEY_WIDTH).bfloat16(),
        "output": torch.empty(SEQS, HEADS, VALUE_WIDTH).bfloat16(),
        "page_table": torch.arange(num_pages).int().view(SEQS, -1),
        "cache_seqlens": torch.tensor([70, 256]).int(),
        "cu_seqlens_q": torch.arange(SEQS + 1).int(),
    }

    def prepare_call(state):
        (spec,) = state.scratch_specs()
        tensors["scratch"] = torch.empty(spec.shape, dtype=spec.dtype)
        binding = state.bind(**tensors)
        state.prime(binding)
        return PreparedCall(run=lambda: state.run(binding))

    plan = mla.plan(caps)
    with PreparationSession(device="cuda:0", autotune=False, compile_workers=0) as session:
        session.prepare([plan.request(name="mla", prepare_call=prepare_call)])
        record.launches.clear()
        with nothing_compiles():
            out, lse = mla.run(plan=plan, binding=mla.bind(plan, **tensors))
    assert out.data_ptr() == tensors["output"].data_ptr()
    assert lse.shape == (SEQS, HEADS)
    assert_built_for_sm120(record)
