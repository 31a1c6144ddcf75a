"""Random heads, norms and angles, and a float32 oracle for what the RoPE kernels make of them."""

import torch

from glowplug.ops.block import Norm, Rotation


def random_parts(count, tokens, width, dtype):
    """A strided view of parts, with NaN all around it."""
    memory = torch.full((count + 1, tokens, width + 16), torch.nan, dtype=dtype)
    parts = memory[:count, :, 8:-8]
    size = 2 ** (2 * torch.rand(tokens, 1) - 1)
    parts.copy_(torch.randn(parts.shape) * size * count**-0.5)
    return parts


def random_norm(kind, head_dim, dtype, eps=0.25):
    """The weight is not aligned, and `eps` is large enough to show."""
    if kind is None:
        return None
    return Norm((1 + 0.3 * torch.randn(head_dim + 1)).to(dtype)[1:], kind, eps)


def random_rotation(tokens, rotary_dim, dtype):
    """cos and sin are slices of wider tables, with different strides and odd offsets."""
    if rotary_dim == 0:
        return None
    pairs = rotary_dim // 2
    angles = 7 * torch.rand(tokens, pairs)
    cos = torch.full((tokens, rotary_dim + 1), torch.nan, dtype=dtype)[:, 1 : 1 + pairs]
    sin = torch.full((tokens, pairs + 3), torch.nan, dtype=dtype)[:, 3:]
    return Rotation(cos.copy_(angles.cos()), sin.copy_(angles.sin()))


def moved(value, device):
    """Move a tensor, or those of a tuple, and keep strides and offsets as they are."""
    if isinstance(value, tuple):
        return type(value)(*(moved(field, device) for field in value))
    if not isinstance(value, torch.Tensor) or value.device == device:
        return value
    storage = value.untyped_storage().to(device=device)
    empty = value.new_empty(0, device=device)
    return empty.set_(storage, value.storage_offset(), value.shape, value.stride())


def expected_heads(parts, head_dim, norm=None, rotation=None, rope="none"):
    """Return `[tokens, heads, head_dim]` in float32. RoPE is a product of complex numbers."""
    x = parts.float().sum(0).unflatten(1, (-1, head_dim))
    if norm is not None:
        weight = norm.weight.float() + (1 if norm.kind == "rms_plus_one" else 0)
        x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * weight
    if rotation is not None:
        pairs = rotation.cos.shape[1]
        index = torch.arange(pairs)
        real, imaginary = (index, index + pairs) if rope == "half" else (2 * index, 2 * index + 1)
        turn = torch.complex(rotation.cos.float(), rotation.sin.float())[:, None]
        turned = torch.complex(x[..., real], x[..., imaginary]) * turn
        x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
