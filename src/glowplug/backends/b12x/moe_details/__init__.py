"""The parts of `B12xMoe`.

An expert has two projections: `first`, which is gate and up as one matrix, and `down`. b12x numbers
them 1 and 2, and in places calls the first `w13`.

recipes   which of b12x's modes runs a spec, and with which options
buckets   the token counts at which b12x's kernels change
layouts   how a layer stores its weights for each mode
packing   the orders in which b12x's kernels read values and scales
weights   b12x's weight object, pointed at a layer's buffers
"""
