"""Print a model's perplexity in each format, beside the unquantized model's.

The default text, perplexity.txt, is a story that a language model wrote for this script. It is
scored in one pass, so it must fit in the model's context.
"""

import argparse
import math
import sys
from pathlib import Path

import torch

from glowplug import Target, hf
from glowplug.formats import FORMATS
from glowplug.formats.search import METHODS
from glowplug.hf.text import encode, load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_suffix(".txt")
QUANTIZED = [name for name, codec in FORMATS.items() if codec.quantized]
# The column that each choice of activations gets.
ACTIVATIONS = {"a16": "16-bit activations", "quantized": "Quantized activations"}


@torch.inference_mode()
def perplexity(model: str, ids: torch.Tensor, **options: str | bool | None) -> float:
    network = hf.load(model, **options)
    ids = ids.to(network.device)
    return math.exp(network(ids, labels=ids, use_cache=False).loss)


def simulated_perplexity(
    target: str, model: str, ids: torch.Tensor, **options: str | bool | None
) -> float:
    # The simulator is test equipment, and so is in the checkout but not in the package.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.simulator.runtime import simulating, simulator_for

    with simulating(simulator_for(Target.parse(target))):
        return perplexity(model, ids.cpu(), **options | {"device": "cpu", "backend": "triton"})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="an unquantized folder or hub id")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=2048, help="the most tokens to score")
    parser.add_argument("--formats", nargs="*", choices=QUANTIZED, default=QUANTIZED)
    parser.add_argument(
        "--head-formats",
        nargs="+",
        choices=QUANTIZED,
        default=[],
        help="also score the model with only its head in each of these formats",
    )
    parser.add_argument("--method", choices=METHODS, default="max", help="how scales are chosen")
    parser.add_argument("--activations", nargs="+", choices=ACTIVATIONS, default=list(ACTIVATIONS))
    parser.add_argument("--dtype", default="bfloat16", help="of all that is not quantized")
    parser.add_argument("--device", help="default: the GPU, if there is one")
    parser.add_argument(
        "--simulate",
        metavar="TARGET",
        help="run the quantized models on the CPU, on the kernels that are compiled for TARGET",
    )
    parser.add_argument("--fuse", action=argparse.BooleanOptionalAction, default=True)
    return parser.parse_args()


def read_tokens(model: str, text_file: Path, max_tokens: int) -> torch.Tensor:
    ids = encode(load_tokenizer(model), text_file.read_text("utf-8-sig"), chat=False)
    if min(max_tokens, ids.shape[1]) < 2:
        raise ValueError("a perplexity needs at least 2 tokens")
    return ids[:, :max_tokens]


def print_table(args: argparse.Namespace) -> None:
    """Print a Markdown table, a row at a time."""
    ids = read_tokens(args.model, args.text, args.tokens)
    print(f"{args.model}, {ids.shape[1]} tokens of {args.text.name}", file=sys.stderr)
    options = {"dtype": args.dtype, "device": args.device, "fuse": args.fuse}
    unquantized = perplexity(args.model, ids, **options)

    columns = [ACTIVATIONS[name] for name in args.activations]
    print_row(["Format", *columns])
    print_row(["---"] * (1 + len(columns)))
    blanks = [""] * (len(columns) - 1)
    print_row([f"Unquantized {args.dtype}", f"{unquantized:.2f}", *blanks])
    rows = {f"`{name}`": {"quantize": name} for name in args.formats}
    rows |= {f"Only the head in `{name}`": {"quantize_head": name} for name in args.head_formats}
    for label, formats in rows.items():
        cells = [label]
        for activations in args.activations:
            settings = {"activations": activations, "method": args.method, **formats, **options}
            if args.simulate is None:
                found = perplexity(args.model, ids, **settings)
            else:
                found = simulated_perplexity(args.simulate, args.model, ids, **settings)
            cells.append(f"{found:.2f} ({found / unquantized - 1:+.1%})")
        print_row(cells)


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    args = parse_arguments()
    try:
        print_table(args)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
