"""Operands that ranks quantize in chunks and gather, against those of all tokens at once."""

import pytest
import torch

from glowplug.backends.swizzle import unswizzle
from glowplug.backends.triton.activations import quantizer
from glowplug.backends.triton.block.norms import AddNorm
from glowplug.backends.triton.gathering import gather_operands
from glowplug.jit.runtime import runtime_for
from glowplug.ops import GemmSpec
from glowplug.ops.block import Norm, Residual
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.tokens import TokenSplit
from tests.parallel.support import interpret, needs_interpreter, on_ranks
from tests.support import BF16, uneven

pytestmark = [pytest.mark.kernel, needs_interpreter]

K = 256
# The format, the keywords of `quantizer`, and how many layers store an input scale.
FORMS = [
    ("fp8_block", {}, 0),
    ("fp8_block", {"plain": True}, 0),
    ("fp8_channel", {}, 0),
    ("fp8_tensor", {}, 2),
    ("mxfp8", {}, 0),
    ("mxfp4", {"plain": True}, 0),
    ("mxfp4", {"native": False}, 0),
    ("nvfp4", {}, 3),
    ("nvfp4", {"plain": True}, 1),
]


def meaningful_bytes(form, operand, tokens):
    """Return the operand's three tensors without their padding, which is never written."""
    values, scales, row_scales = operand
    if scales is not None and scales.itemsize == 1:
        tiles, _, per_tile = scales.shape
        columns = tiles * per_tile
        if form.plain:
            scales = unswizzle(scales.view(torch.uint8).view(-1, columns), tokens, columns)
        else:
            scales = scales.view(-1)[: tokens * columns]
    row_scales = None if row_scales is None else row_scales[:tokens]
    present = [each for each in (values, scales, row_scales) if each is not None]
    assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in present)
    return [
        torch.empty(each.shape, dtype=each.dtype).copy_(each).view(torch.uint8) for each in present
    ]


def gather_every_form(group, token_counts):
    interpret()
    runtime = runtime_for(torch.device("cpu"))
    norm = Norm(torch.ones(K, dtype=BF16), "rms", 1e-6)
    for format, options, num_scales in FORMS:
        spec = GemmSpec(n=128, k=K, format=format, calibrated=num_scales > 0)
        form = quantizer(spec, runtime, **options)
        add_norm = AddNorm(spec, form)
        scales = [torch.tensor([0.01 * (1 + index)]) for index in range(num_scales)]
        for tokens in token_counts:
            split, x = TokenSplit(Exchange.of(group), tokens), uneven(tokens, K, dtype=BF16)
            _, own, rows = add_norm.run(Residual(split.own(x)), norm, scales, keep_rows=True)
            operands, (all_rows,) = gather_operands(split, form, own, extras=[rows])
            all_rows = all_rows.contiguous()
            assert torch.allclose(all_rows.float(), torch.rms_norm(x.float(), (K,)), rtol=1e-2)
            for operand, scale in zip(operands, scales or [None], strict=True):
                expected = form.prepare(all_rows, scale)
                found, wanted = (meaningful_bytes(form, o, tokens) for o in (operand, expected))
                assert len(found) == len(wanted)
                assert all(map(torch.equal, found, wanted)), (format, options, tokens)
                # The vendor route multiplies a whole bucket of rows.
                room = operand[0].untyped_storage().nbytes()
                assert room >= form.rows_with_room(tokens) * operand[0][0].nbytes


@pytest.mark.parametrize(
    ("size", "token_counts"),
    [
        pytest.param(2, (1, 5), marks=pytest.mark.slow),
        pytest.param(3, (2, 6, 130), marks=pytest.mark.full),
        pytest.param(2, (259,), marks=pytest.mark.full),
    ],
)
def test_gathered_operands_are_those_of_all_tokens(size, token_counts):
    on_ranks(size, gather_every_form, token_counts)
