"""Count the bytes that it takes to fold a decoder block's small kernels into their neighbours.

A fold spares a launch, but every program of the kernel that takes over must then read the small
kernel's inputs. The bytes come from the grids that one decode step at batch 1 launches on the meta
device, so this needs no GPU. The times are estimates from the assumptions below. None is measured.
"""

import argparse
import math
from typing import Any, NamedTuple

import torch

import glowplug as gp
from glowplug.decoder import BlockFeatures, Residual
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Runtime, standing_in
from glowplug.models import meta_modules
from glowplug.ops.block import BlockSpec

# The assumptions. Bandwidths are in bytes per microsecond.
LAUNCH_US = 2.0
L2_PER_DRAM_BANDWIDTH = 2.5
SM_BANDWIDTH = 125e3
DRAM_BANDWIDTHS = {"rtx5090": 1792e3, "h100": 3350e3}

BF16_BYTES, FLOAT32_BYTES = 2, 4


def llama_8b(calibrated: bool = False) -> BlockSpec:
    def linear(n: int, k: int = 4096) -> gp.GemmSpec:
        return gp.GemmSpec(n, k, format="nvfp4", calibrated=calibrated)

    return BlockSpec(
        features=BlockFeatures(),
        qkv=(linear(4096), linear(1024), linear(1024)),
        attention=gp.AttentionSpec(32, 8, 128),
        output=linear(4096),
        gate_up=(linear(14336), linear(14336)),
        down=linear(4096, 14336),
    )


def qwen3_30b() -> BlockSpec:
    def linear(n: int, k: int = 2048) -> gp.GemmSpec:
        return gp.GemmSpec(n, k, format="fp8_block")

    return BlockSpec(
        features=BlockFeatures(qk_norm=True),
        qkv=(linear(4096), linear(512), linear(512)),
        attention=gp.AttentionSpec(32, 4, 128),
        output=linear(2048, 4096),
        moe=gp.MoeSpec(128, 2048, 768, 8, format="fp8_block"),
    )


MODELS = {"Llama-3.1-8B NVFP4": llama_8b(), "Qwen3-30B-A3B FP8": qwen3_30b()}


class Reads(NamedTuple):
    """Programs that read this many bytes from L2 between them, in equal shares."""

    programs: int
    size: int

    def time_us(self, card: str) -> float:
        on_busiest_sm = math.ceil(self.programs / gp.Target.parse(card).sm_count)
        through_one_sm = on_busiest_sm * self.size / self.programs / SM_BANDWIDTH
        return max(through_one_sm, self.size / (L2_PER_DRAM_BANDWIDTH * DRAM_BANDWIDTHS[card]))


class Fold(NamedTuple):
    """How a small kernel's inputs are read: in a launch of its own, and inside its neighbour."""

    name: str
    separate: Reads
    folded: Reads


class GridRecorder(Runtime):
    """Lists the grids of each kernel's launches. It builds only binaries that decide a grid."""

    def __init__(self, card: str) -> None:
        super().__init__(gp.Target.parse(card), torch.device("meta"))
        self.grids: dict[str, list[Grid]] = {}

    def launch(self, binary: Binary, grid: Grid, *arguments: Any) -> None:
        self.grids.setdefault(binary.kernel.name, []).append(grid)


def count_folds(spec: BlockSpec, card: str, keys: int) -> list[Fold]:
    recorder = GridRecorder(card)
    with standing_in(recorder, "meta"), torch.no_grad():
        block = meta_modules.make_block(spec, "triton")
        _, pending = block(
            Residual(meta_modules.empty(1, spec.hidden_size, dtype=spec.dtype)),
            *meta_modules.decode_batch(spec.attention, keys),
            meta_modules.decode_rotation(spec),
        )
    grids = recorder.grids
    qkv_tiles, qkv_splits, _ = grids["joined_gemm"][0]
    _, key_splits, _ = grids["rope_attention"][0]
    o_tiles, o_splits, _ = grids["gemm"][0]

    # A norm reads the stream, its own weight, and the parts of the branch before it.
    row_and_weight = 2 * spec.hidden_size * BF16_BYTES
    attention_norm = Reads(1, row_and_weight + pending.parts.nbytes)
    mlp_norm = Reads(1, row_and_weight + o_splits * spec.hidden_size * FLOAT32_BYTES)
    # The merge reads a partial result and a log-sum-exp for each head and split.
    head_bytes = key_splits * (spec.attention.head_dim + 1) * FLOAT32_BYTES
    merge = Reads(math.prod(grids["merge_splits"][0]), spec.attention.num_heads * head_bytes)

    def into(name: str, separate: Reads, tiles: int, splits: int = 1) -> Fold:
        """Each column tile reads everything. Its splits of K share that."""
        return Fold(name, separate, Reads(tiles * splits, tiles * separate.size))

    folds = [
        into("Attention norm into qkv", attention_norm, qkv_tiles, qkv_splits),
        into("Merge into o", merge, o_tiles, o_splits),
    ]
    if spec.moe is None:
        return [*folds, into("MLP norm into gate and up", mlp_norm, grids["gated_gemm"][0][0])]
    router = Reads(1, spec.moe.num_experts * spec.hidden_size * BF16_BYTES)
    return [
        *folds,
        into("MLP norm into the router", mlp_norm, grids["route_tokens"][0][0]),
        into("Router into the experts", router, math.prod(grids["expert_gemm"][0])),
    ]


def table(keys: int) -> list[str]:
    """Return the lines of a Markdown table."""
    rows = []
    for model, spec in MODELS.items():
        for card in DRAM_BANDWIDTHS:
            for name, separate, folded in count_folds(spec, card, keys):
                extra_mb = (folded.size - separate.size) / 1e6
                folded_us, separate_us = folded.time_us(card), LAUNCH_US + separate.time_us(card)
                rows.append(
                    f"| {name} | {model} | {card} | {folded.programs} | {extra_mb:.1f} "
                    f"| {folded_us:.1f} | {separate_us:.1f} |"
                )
    header = "| Fold | Model | Card | Programs | Extra MB | Folded, us | Separate, us |"
    return [header, "| --- " * 7 + "|", *sorted(rows)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=4096, help="the sequence's length")
    print("\n".join(table(parser.parse_args().keys)))
