"""Print a model's perplexity in each format, beside the unquantized model's.

The default text, perplexity.txt, is a story that a language model wrote for this script. It is
scored in one pass, so it must fit in the model's context.
"""

import argparse
import math
import sys
from pathlib import Path

import torch

from glowplug import hf
from glowplug.formats import FORMATS
from glowplug.hf.text import encode, load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_suffix(".txt")
QUANTIZED = [name for name, form in FORMATS.items() if form.quantized]
ACTIVATIONS = {"a16": "16-bit activations", "quantized": "Quantized activations"}


@torch.inference_mode()
def perplexity(model: str, ids: torch.Tensor, **options: str | None) -> float:
    network = hf.load(model, **options)
    ids = ids.to(network.device)
    return math.exp(network(ids, labels=ids, use_cache=False).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="an unquantized folder or hub id")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=2048, help="the most tokens to score")
    parser.add_argument("--formats", nargs="+", choices=QUANTIZED, default=QUANTIZED)
    parser.add_argument("--activations", nargs="+", choices=ACTIVATIONS, default=list(ACTIVATIONS))
    parser.add_argument("--dtype", default="bfloat16", help="of all that is not quantized")
    parser.add_argument("--device", help="default: the GPU, if there is one")
    args = parser.parse_args()
    try:
        ids = encode(load_tokenizer(args.model), args.text.read_text("utf-8-sig"), chat=False)
        if min(args.tokens, ids.shape[1]) < 2:
            raise ValueError("a perplexity needs at least 2 tokens")
        ids, options = ids[:, : args.tokens], {"dtype": args.dtype, "device": args.device}
        print(f"{args.model}, {ids.shape[1]} tokens of {args.text.name}", file=sys.stderr)
        base = perplexity(args.model, ids, **options)
        print_row("Format", *(ACTIVATIONS[name] for name in args.activations))
        print_row("---", *("---" for _ in args.activations))
        print_row(f"Unquantized {args.dtype}", f"{base:.2f}", *("" for _ in args.activations[1:]))
        for form in args.formats:
            found = (
                perplexity(args.model, ids, quantize=form, activations=name, **options)
                for name in args.activations
            )
            print_row(f"`{form}`", *(f"{each:.2f} ({each / base - 1:+.1%})" for each in found))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
