"""The batch sizes that b12x's attention is compiled for.

b12x has two modes. In *decode* every sequence has one query. *Extend* is its word for prefill,
where a sequence may have any number.
"""

from glowplug.backends.b12x.base import Bucket, ladder
from glowplug.ops.limits import Limits

# Padding an extend batch only adds idle programs, so its buckets can be further apart.
_DECODE_GROWTH = 2
_EXTEND_GROWTH = 4
# This must exceed `MAX_EXTEND_SEQS`, or `is_decode` could not tell the two modes apart.
_MIN_EXTEND_TOKENS = 128
# b12x unrolls a loop over an extend batch, which takes minutes to compile for 256 sequences.
# Larger batches run in groups of this many.
MAX_EXTEND_SEQS = 64


def is_decode(bucket: Bucket) -> bool:
    return bucket.tokens == bucket.seqs


def decode_sizes(seqs: int) -> list[int]:
    """Return the decode buckets' numbers of sequences, up to the first that holds `seqs`."""
    return ladder(1, _DECODE_GROWTH, seqs)


def extend_sizes(tokens: int) -> list[int]:
    """Return the extend buckets' numbers of tokens, up to the first that holds `tokens`."""
    return ladder(_MIN_EXTEND_TOKENS, _EXTEND_GROWTH, tokens)


def decode_bucket(*, seqs: int, pages: int) -> Bucket:
    """Return the smallest decode bucket for `seqs` sequences, with a page table `pages` wide."""
    padded_seqs = decode_sizes(seqs)[-1]
    return Bucket(tokens=padded_seqs, seqs=padded_seqs, pages=pages)


def extend_bucket(*, tokens: int, seqs: int, pages: int) -> Bucket:
    """Return the smallest extend bucket for a batch, with a page table `pages` wide."""
    padded_tokens = extend_sizes(tokens)[-1]
    padded_seqs = ladder(1, _EXTEND_GROWTH, min(seqs, MAX_EXTEND_SEQS))[-1]
    return Bucket(tokens=padded_tokens, seqs=padded_seqs, pages=pages)


def decode_buckets(limits: Limits, pages: int) -> list[Bucket]:
    """Return the decode buckets that cover `limits`, from small to large."""
    return [decode_bucket(seqs=seqs, pages=pages) for seqs in decode_sizes(limits.max_seqs)]


def extend_buckets(limits: Limits, pages: int) -> list[Bucket]:
    """Return the extend buckets that cover `limits`, from small to large."""
    buckets = []
    for tokens in extend_sizes(limits.tokens):
        for seqs in ladder(1, _EXTEND_GROWTH, min(limits.max_seqs, MAX_EXTEND_SEQS)):
            buckets.append(Bucket(tokens=tokens, seqs=seqs, pages=pages))
    return buckets
