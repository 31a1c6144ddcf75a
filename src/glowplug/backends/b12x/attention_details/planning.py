"""Make b12x's own plan for an attention bucket."""

from typing import Any

import torch

from glowplug.backends.b12x.attention_details.buckets import is_decode
from glowplug.backends.b12x.base import Bucket
from glowplug.ops import AttentionSpec

# b12x's `window_left` for a query that sees all earlier keys.
_NO_WINDOW = -1


class Planner:
    """Describes one layer to `api`, which is the module `b12x.attention.paged`.

    Attributes:
        window_left: The layer's window as b12x counts it, without the query's own key.
    """

    def __init__(self, api: Any, spec: AttentionSpec, device: torch.device) -> None:
        self._api = api
        self._spec = spec
        self._device = device
        self.window_left = _NO_WINDOW if spec.window is None else spec.window - 1

    def prepare(self, bucket: Bucket) -> Any:
        """Return b12x's plan for a bucket, ready to be bound to a call's tensors."""
        if is_decode(bucket):
            return self._prepare_decode(bucket)
        return self._prepare_extend(bucket)

    def _prepare_decode(self, bucket: Bucket) -> Any:
        capacity = self._api.decode_graph_capacity(
            **self._layer_arguments(),
            q_dtype=self._spec.dtype,
            batch=bucket.seqs,
            max_cache_page_count=bucket.pages,
            window_left=self.window_left,
        )
        b12x_plan = self._make_b12x_plan(
            bucket,
            mode="decode",
            max_work_items=capacity.max_work_items,
            max_partial_rows=capacity.max_partial_rows,
        )
        b12x_plan.prepare_decode_graph_replay_state(
            batch=bucket.seqs, max_page_table_width=bucket.pages, window_left=self.window_left
        )
        return b12x_plan

    def _prepare_extend(self, bucket: Bucket) -> Any:
        capacity = self._api.extend_graph_capacity(
            **self._layer_arguments(),
            q_dtype=self._spec.dtype,
            batch=bucket.seqs,
            max_cache_page_count=bucket.pages,
            window_left=self.window_left,
            total_q_capacity=bucket.tokens,
        )
        b12x_plan = self._make_b12x_plan(
            bucket, mode="extend", max_work_items=capacity.max_work_items, max_partial_rows=0
        )
        # b12x sizes its state from the batch with the most work. There, every context is full, and
        # every sequence has one query except the last, which has all the rest.
        query_offsets = [*range(bucket.seqs), bucket.tokens]
        cu_seqlens_q = torch.tensor(query_offsets, dtype=torch.int32, device=self._device)
        full_length = bucket.pages * self._spec.page_size
        b12x_plan.prepare_graph_replay_state(
            page_table=cu_seqlens_q.new_zeros((bucket.seqs, bucket.pages)),
            cache_seqlens=cu_seqlens_q.new_full((bucket.seqs,), full_length),
            cu_seqlens_q=cu_seqlens_q,
            active_total_q=bucket.tokens,
            window_left=self.window_left,
        )
        return b12x_plan

    def _make_b12x_plan(
        self, bucket: Bucket, *, mode: str, max_work_items: int, max_partial_rows: int
    ) -> Any:
        caps = self._api.Caps(
            **self._layer_arguments(),
            mode=mode,
            dtype=self._spec.dtype,
            max_total_q=bucket.tokens,
            max_batch=bucket.seqs,
            max_page_table_width=bucket.pages,
            max_work_items=max_work_items,
            max_partial_rows=max_partial_rows,
            num_cache_pages=bucket.pages,
            # Even for eager calls: without this, b12x reads the lengths on the host.
            use_cuda_graph=True,
            copy_runtime_metadata=False,
        )
        return self._api.plan(caps)

    def _layer_arguments(self) -> dict[str, Any]:
        """Return the description of the layer that all of b12x's planning functions take."""
        spec = self._spec
        return {
            "device": self._device,
            "kv_dtype": spec.kv_dtype,
            "num_q_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "head_dim_qk": spec.head_dim,
            "head_dim_vo": spec.head_dim,
            "page_size": spec.page_size,
        }
