"""Trial runs of latent attention."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from glowplug.backends.b12x.base import Bucket
from glowplug.backends.b12x.trials.base import Trial
from glowplug.ops.latent_attention import LatentAttentionInputs, reference

if TYPE_CHECKING:
    from glowplug.backends.b12x.latent_attention import B12xLatentAttention

# The sequences share so many pages, which keeps a long context small.
_NUM_PAGES = 32
# The other sequences than the first are at most this long, which keeps the reference cheap.
_SHORT_KEYS = 700


class LatentAttentionTrial(Trial):
    """A decode batch whose first sequence fills the page table, and so uses every split."""

    def __init__(self, plan: "B12xLatentAttention", checks: bool) -> None:
        super().__init__(plan, checks)
        self._plan = plan

    def run(self, bucket: Bucket) -> None:
        inputs = self._draw(bucket)

        def change_inputs() -> None:
            for old, new in zip(inputs[:-1], self._draw(bucket)[:-1], strict=True):
                old.copy_(new)  # type: ignore[attr-defined]

        self._run_and_replay(
            lambda: self._plan.run_in_bucket(bucket, inputs),
            lambda out: self._check(bucket, inputs, out),
            change_inputs,
        )

    def _draw(self, bucket: Bucket) -> LatentAttentionInputs:
        spec, random, seqs = self._plan.spec, self._random, bucket.tokens
        max_keys = bucket.pages * spec.page_size
        seq_lens = random.integers(1, min(max_keys, _SHORT_KEYS) + 1, (seqs,)).int()
        seq_lens[0] = max_keys
        return LatentAttentionInputs(
            q=random.normal(seqs, spec.num_heads, spec.key_dim),
            cache=random.normal(*spec.cache_shapes(_NUM_PAGES)[0]),
            page_table=random.integers(0, _NUM_PAGES, (seqs, bucket.pages)).int(),
            seq_lens=seq_lens,
            cu_seqlens_q=torch.arange(seqs + 1, dtype=torch.int32, device=self.device),
            max_query_len=1,
        )

    def _check(self, bucket: Bucket, inputs: LatentAttentionInputs, out: Tensor) -> None:
        spec, rows = self._plan.spec, self._rows_to_compare(bucket.tokens)
        expected = reference(
            inputs.q[rows],
            inputs.cache,
            inputs.page_table[rows],
            inputs.seq_lens[rows],
            inputs.cu_seqlens_q[: len(rows) + 1],
            latent_dim=spec.latent_dim,
            scale=spec.scale,
        )
        self._compare(bucket, out[rows], expected)
