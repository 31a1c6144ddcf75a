"""`@triton.jit` code. It makes no policy decisions: the plans one folder up choose the constexprs.

Entry kernels, which a plan launches:

    gemm.py        GEMM, and the sum that ends split-K
    joined.py      one GEMM for several layers, and gate and up with their activation
    moe.py         routing, the experts' GEMM, and the sum over a token's experts
    router.py      each token's logits, its choice of experts and their weights
    attention.py   paged attention
    splits.py      the merge that ends split-KV, with or without a quantizer
    segments.py    batch-invariant attention, and the merge of its segments
    torch_ops.py   batch-invariant stand-ins for torch's matrix product and row sum
    permute.py     the reordering of an input's columns, for act-order
    rope.py        q/k norm, RoPE and the write to the KV cache
    rope_attention.py  decode attention that does the work of rope.py first
    latent_attention.py   latent attention (MLA), the write to its cache, and its tables for b12x
    delta_step.py  Gated DeltaNet, a token at a time
    delta_chunks.py  its prefill, in chunks
    kv_cache.py    the write to the KV cache
    quantize.py    activation quantizers
    fused.py       RMSNorm and SiLU-and-multiply, each fused with a quantizer
    add_norm.py    a decoder block's residual add, RMS norm and quantizer
    late_norm.py   a norm in two halves, around the product of q, k and v
    gated_activation.py   a decoder block's `act(gate) * up` and quantizer
    buckets.py     the padding around b12x's attention
    rescale.py     the scales and bias that the vendor's NVFP4 product leaves out
    quantize_weight.py   a reload's dense weight -> a layer's buffers

Their helpers:

    tiles.py       the main loop of GEMM and MoE
    loaders.py     one step of that loop for each weight format
    addresses.py   where its values and scales lie, in each layout
    prefetch.py    the prefetch of a product's first weights
    decode.py      packed weights -> 16-bit floats
    decode_int4.py the same for INT4
    encode.py      floats -> packed activations
    weight_io.py   the loads and stores of quantize_weight.py
    weight_scales.py     its choice of scales, by either method
    weight_rounding.py   its arithmetic, which gives the bits of `gp.quantize`
    activations.py the activation functions of an MLP
    operands.py    a row in registers -> the operand of a product
    rms.py         the steps of an RMS norm
    parts.py       the sum of a result that was left in parts
    softmax.py     the main loop of attention
    heads.py       the norm and the rotation of a head
    delta_inputs.py  Gated DeltaNet's convolution, gates and norms
    indices.py     safe reads of a batch's metadata
    dependent.py   the wait and the prefetch of dependent launch

Conventions:

- Names in capitals are constexprs. An `if` on one, or on a pointer that is None, is decided while
  compiling.
- Constants are named inside the function that uses them, and helpers are imported by name. The
  cache key (`jit/keys.py`) follows no other kind of global, and refuses one.
- Helpers take related arguments as a NamedTuple, which costs nothing at run time. Build one that
  holds constexprs in the call itself: an assignment would turn them into tensors.
- A `live` mask marks the rows of a tile that exist. `offsets` count elements from a pointer.
"""
