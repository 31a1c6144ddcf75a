"""What `attention.B12xAttention` needs to make a few of b12x's binaries serve all calls.

b12x compiles for a batch's size, its page table's width and the cache's strides. So `buckets` fixes
a short list of sizes, `padding` pads each batch to one of them, and `kv_cache` presents every cache
as a contiguous one. `planning` makes b12x's plan for a bucket.

`routing` says which calls are better left to Triton, and `contests` lets tuning move them.
"""
