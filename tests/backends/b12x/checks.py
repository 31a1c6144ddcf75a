"""Call a layer on random inputs, and compare its result with our reference."""

import torch

from glowplug.ops import gemm, moe
from tests.backends.b12x import layers
from tests.support import Batch, assert_rows_close, is_quantized, routing, uneven

# Arguments of `warm_up` that reach both kinds of activations, and both of attention's modes.
SMALL_LIMITS = {"max_tokens": 9, "max_seqs": 2, "max_seq_len": 2000}
# b12x's quantizers break ties their own way, and quantize the activation before rounding it.
QUANTIZED_MOE_TOLERANCE = 0.15
# By the format of the product's activations.
MOE_TOLERANCES = {"bf16": 1e-2, "mxfp8": 0.1, "nvfp4": QUANTIZED_MOE_TOLERANCE}


def as_bytes(tensor):
    return tensor.flatten().view(torch.uint8)


def check_linear(layer, w, bias, tokens):
    x = uneven(tokens, w.shape[1], dtype=layer.dtype)
    expected = gemm.reference(x, w, bias, quantized=is_quantized(layer, tokens))
    assert_rows_close(layer(x), expected)


def check_linear_against_its_own_weight(layer, tokens):
    check_linear(layer, layer.unpack()["weight"], layer.bias, tokens)


def expected_moe(layer, weights, x, topk_ids, topk_weights):
    gate, up, down = weights
    return moe.reference(
        x,
        gate=gate,
        up=up,
        down=down,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        quantized=is_quantized(layer, len(x)),
        activation_format=layer.spec.activation_format,
        act_fn=layer.spec.act_fn,
        swiglu_limit=layer.spec.swiglu_limit,
        expert_map=getattr(layer, "expert_map", None),
    )


def check_moe(layer, weights, tokens, id_dtype=torch.int32):
    """Return the inputs that the layer was called with."""
    x = uneven(tokens, layer.spec.hidden_size, dtype=layer.dtype)
    topk_ids, topk_weights = routing(tokens, layers.EXPERTS, layers.TOP_K, id_dtype)
    # An id of no expert. Cut down to 32 bits, the int64 one would be a valid id.
    topk_ids[0, -1] = 2**32 + 1 if id_dtype == torch.int64 else layers.EXPERTS
    inputs = x, topk_ids, topk_weights
    y = layer(*inputs)
    tolerance = MOE_TOLERANCES[layer.selection.route_for(tokens).product]
    assert_rows_close(y, expected_moe(layer, weights, *inputs), tolerance)

    # The tolerance must not be so wide that it hides a swap of gate and up.
    gate, up, down = weights
    if gate is not None:
        swapped = expected_moe(layer, (up, gate, down), *inputs)
        assert (y - swapped).norm() > 0.4 * swapped.norm()
    return inputs


def check_attention(layer, sequences, max_query_len, rearrange=None, **batch_options):
    """`sequences` holds (new tokens, length) pairs. `rearrange` gives the inputs other strides."""
    batch = Batch.make(layer.spec, sequences, **batch_options)
    expected = batch.expected(layer)
    inputs = batch.on("cpu")
    if rearrange is not None:
        inputs = rearrange(*inputs)
    assert_rows_close(layer(*inputs, max_query_len=max_query_len), expected)
