"""Count the programs, waves and bytes of the products in a decoder block, at 1 to 64 tokens.

The counts come from real launches on the meta device and from the binaries that those would run,
so this needs no GPU. Nothing is timed.

- Programs: those that have work. The routes of an MoE are taken to be spread evenly.
- Waves: the programs, over as many as all SMs hold at once.
- Bytes: what the programs load and store, over the bytes of the weights that the call needs. Each
  tile of rows loads its weights, each tile of columns loads the inputs, and the float32 parts of
  split-K are stored and loaded again. The inputs' scales and a folded norm are left out.

To count another version of Glowplug, put its `src` on PYTHONPATH.
"""

import argparse
import math
import runpy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fold_costs import llama_8b, qwen3_30b

import glowplug as gp
from glowplug.decoder import Batch, Residual, Rotation
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Runtime, standing_in
from glowplug.models.meta_modules import decode_batch, empty, make_block, make_layer
from glowplug.ops.block import BlockSpec

# Read from this checkout, since another version may not have it.
RESIDENCY = runpy.run_path(str(Path(__file__).parents[1] / "src/glowplug/jit/residency.py"))

MODELS = {"Llama-3.1-8B NVFP4": llama_8b(calibrated=True), "Qwen3-30B-A3B FP8": qwen3_30b()}
CARDS = ("rtx5090", "h100")
TOKEN_COUNTS = (1, 16, 32, 64)
BLOCK_PRODUCTS = ("qkv", "o", "gate, up", "down")
KEYS = 4096


class Launch(NamedTuple):
    binary: Binary
    grid: Grid
    arguments: dict[str, Any]


class Counts(NamedTuple):
    """`moved` and `parts` are relative to the bytes of the weights. `moved` includes `parts`."""

    tile_rows: int
    splits: int
    programs: int
    resident: int
    waves: float
    moved: float
    parts: float


class ProductRecorder(Runtime):
    """Lists the launches of matrix products."""

    def __init__(self, card: str) -> None:
        super().__init__(gp.Target.parse(card), torch.device("meta"))
        self.launches: list[Launch] = []

    def launch(self, binary: Binary, grid: Grid, *arguments: Any) -> None:
        if binary.kernel.name.endswith("gemm"):
            named = dict(zip(binary.signature, arguments, strict=False))
            self.launches.append(Launch(binary, grid, named))

    def take_counts(self) -> list[Counts]:
        launches, self.launches = self.launches, []
        return [count(launch, self.target) for launch in launches]


def stored_weight_bytes(arguments: dict[str, Any]) -> int:
    names = ["w_ptr", "scale_ptr", "up_ptr", "up_scale_ptr"]
    for layer in "second", "third":
        if arguments.get(f"{layer}_n"):
            names += [f"{layer}_w_ptr", f"{layer}_scale_ptr"]
    return sum(arguments[name].nbytes for name in names if arguments.get(name) is not None)


def count(launch: Launch, target: gp.Target) -> Counts:
    binary, (_, splits, _), arguments = launch
    block_m, block_n = binary.constants["BLOCK_M"], binary.constants["BLOCK_N"]
    widths = [arguments.get(name, 0) for name in ("n", "second_n", "third_n")]
    column_tiles = sum(math.ceil(width / block_n) for width in widths)
    weight_bytes: float = stored_weight_bytes(arguments)
    if "num_routes" in arguments:
        rows = arguments["num_routes"]
        matrices = min(rows, arguments["num_experts"])
        weight_bytes *= matrices / arguments["num_experts"]
    else:
        rows, matrices = arguments["num_tokens"], 1
    row_tiles = math.ceil(rows / matrices / block_m)
    programs = matrices * row_tiles * column_tiles * splits
    assert programs <= math.prod(launch.grid)

    x = arguments["x_ptr"]
    # A uint8 holds two FP4 values.
    x_bytes = rows * arguments["k"] * (0.5 if x.dtype == torch.uint8 else x.itemsize)
    outputs = rows * sum(widths)
    moved = row_tiles * weight_bytes + column_tiles * x_bytes
    part_traffic = 0
    if splits > 1:
        part_traffic = 2 * splits * outputs * torch.float32.itemsize
        moved += part_traffic
    else:
        moved += outputs * arguments["out_ptr"].itemsize

    build = compiler.build(binary, target)
    resident = RESIDENCY["resident_programs"](
        target,
        registers=RESIDENCY["register_count"](build.cubin),
        shared_bytes=build.shared_bytes,
        warps=binary.warps,
    )
    return Counts(
        tile_rows=block_m,
        splits=splits,
        programs=programs,
        resident=resident,
        waves=programs / (resident * target.sm_count),
        moved=moved / weight_bytes,
        parts=part_traffic / weight_bytes,
    )


def count_block(spec: BlockSpec, recorder: ProductRecorder, tokens: int) -> dict[str, Counts]:
    """Run a fused block on one sequence with this many new tokens."""
    k_cache, v_cache, one_token = decode_batch(spec.attention, KEYS)
    batch = Batch(
        slots=empty(tokens, dtype=torch.int32),
        page_table=one_token.page_table,
        seq_lens=one_token.seq_lens,
        cu_seqlens_q=one_token.cu_seqlens_q,
        max_query_len=tokens,
    )
    angles = empty(tokens, spec.attention.head_dim // 2, dtype=spec.dtype)
    residual = Residual(empty(tokens, spec.hidden_size, dtype=spec.dtype))
    make_block(spec, "triton")(residual, k_cache, v_cache, batch, Rotation(angles, angles))
    return dict(zip(BLOCK_PRODUCTS, recorder.take_counts(), strict=True))


def count_layers(spec: BlockSpec, recorder: ProductRecorder, tokens: int) -> dict[str, Counts]:
    """Call each `Linear` of a block on its own."""
    layers = {"q": spec.qkv[0], "k or v": spec.qkv[1], "o": spec.output}
    if spec.down is not None:
        layers |= {"gate or up": spec.gate_up[0], "down": spec.down}
    for layer in layers.values():
        make_layer(layer, "triton")(empty(tokens, layer.k, dtype=layer.dtype))
    return dict(zip(layers, recorder.take_counts(), strict=True))


def as_batch_invariant(spec: BlockSpec) -> BlockSpec:
    def flagged(layer: Any) -> Any:
        return None if layer is None else replace(layer, batch_invariant=True)

    return BlockSpec(
        features=spec.features,
        qkv=tuple(map(flagged, spec.qkv)),
        attention=flagged(spec.attention),
        output=flagged(spec.output),
        gate_up=tuple(map(flagged, spec.gate_up)),
        down=flagged(spec.down),
        moe=flagged(spec.moe),
    )


def all_counts(
    token_counts: Sequence[int], fused: bool = True, batch_invariant: bool = False
) -> Iterator[tuple[tuple[str, str, str], list[Counts]]]:
    """Yield each model, card and product, with its counts at each token count."""
    count_products = count_block if fused else count_layers
    for model, usual_spec in MODELS.items():
        spec = as_batch_invariant(usual_spec) if batch_invariant else usual_spec
        for card in CARDS:
            recorder = ProductRecorder(card)
            with standing_in(recorder, "meta"), torch.no_grad():
                by_tokens = [count_products(spec, recorder, tokens) for tokens in token_counts]
            for product in by_tokens[0]:
                yield (model, card, product), [counts[product] for counts in by_tokens]


def table(
    token_counts: Sequence[int] = TOKEN_COUNTS, fused: bool = True, batch_invariant: bool = False
) -> list[str]:
    """Return the lines of a Markdown table, whose cells read "programs / waves / bytes"."""
    sizes = [f"{tokens} tokens" if tokens > 1 else "1 token" for tokens in token_counts]
    header = ["Model", "Card", "Product", *sizes]
    rows = [header, ["---"] * len(header)]
    for names, counts in all_counts(token_counts, fused, batch_invariant):
        cells = [f"{each.programs} / {each.waves:.2f} / {each.moved:.2f}" for each in counts]
        rows.append([*names, *cells])
    return [f"| {' | '.join(row)} |" for row in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKEN_COUNTS)
    parser.add_argument("--layers", action="store_true", help="count unfused `Linear` layers")
    parser.add_argument("--batch-invariant", action="store_true", help="count such layers")
    options = parser.parse_args()
    print("\n".join(table(options.tokens, not options.layers, options.batch_invariant)))
