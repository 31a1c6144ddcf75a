"""`glowplug generate`."""

import sys
import time
import unicodedata
from typing import Annotated, Any

import torch
from typer import Argument, Option

from glowplug._util.checks import check_count, check_device, check_positive
from glowplug._util.text import printable
from glowplug.cli import options
from glowplug.cli.output import print_json, say
from glowplug.warmup import WarmupError
from glowplug.warmup.api import warm_up
from glowplug.warmup.freeze import freeze

VERSION = 1
_MAX_NEW_TOKENS = 2**20
# Logits divided by far less would overflow.
_MIN_TEMPERATURE = 1e-6


def _harmless(char: str) -> str:
    """Spell out what could act on a terminal, but keep the spaces and joiners that scripts need."""
    kept = char in "\n\t\u200c\u200d" or unicodedata.category(char) == "Zs"
    return char if kept else printable(char)


def generate(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder or a hub id.")],
    prompt: Annotated[str, Option(help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 128,
    temperature: Annotated[float, Option(help="Sample at this temperature. 0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(help="The seed for sampling.")] = None,
    quantize: Annotated[str | None, Option(help="The format to give an unquantized model.")] = None,
    dtype: Annotated[str, Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    kv_dtype: Annotated[str | None, Option(help="The KV cache's dtype.")] = None,
    activations: Annotated[str, Option(help="auto, a16 or quantized.")] = "auto",
    backend: options.Backend = "auto",
    device: Annotated[str | None, Option(help="Default: the GPU, if there is one.")] = None,
    cache_dir: options.CacheDir = None,
    tables: options.Tables = None,
    json: options.Json = False,
) -> int:
    """Load a model, warm it up and stream its text."""
    check_count("--max-new-tokens", max_new_tokens, maximum=_MAX_NEW_TOKENS)
    sampling = {"temperature": check_positive("--temperature", temperature)} if temperature else {}
    if 0 < temperature < _MIN_TEMPERATURE:
        raise ValueError(f"--temperature must be at least {_MIN_TEMPERATURE}, or 0 for greedy")
    if seed is not None:
        check_count("--seed", seed, 0, 2**63 - 1)
    if device is not None and check_device(device).type == "meta":
        raise ValueError("the meta device has no values to generate from")
    options.use_tables(tables)
    try:
        from glowplug import hf
        from glowplug.hf.text import TokenClock, encode, load_tokenizer
    except ImportError as error:
        say(f"error: {error}")
        return 1
    tokenizer = load_tokenizer(model)
    ids, start = encode(tokenizer, prompt, chat), time.perf_counter()
    network: Any = hf.load(
        model, quantize=quantize, device=device, dtype=dtype, kv_dtype=kv_dtype, backend=backend,
        activations=activations,
    )  # fmt: skip
    load_seconds, length = time.perf_counter() - start, ids.shape[1]
    if (largest := int(ids.max())) >= network.get_input_embeddings().num_embeddings:
        raise ValueError(f"the tokenizer gives the token {largest}, which the model lacks")
    stream = sys.stderr if json else sys.stdout

    def show(text: str) -> None:
        print("".join(map(_harmless, text)), end="", file=stream, flush=True)

    try:
        # Sizes are rounded up, so that runs share their binaries.
        report = warm_up(
            network,
            max_tokens=1 << (length - 1).bit_length(),
            cudagraph_capture_sizes=[1],
            max_seqs=1,
            max_seq_len=max(32768, 1 << (length + max_new_tokens - 1).bit_length()),
            cache_dir=cache_dir,
        )
        if seed is not None:
            torch.manual_seed(seed)
        ids, clock = ids.to(network.device), TokenClock(tokenizer, show)
        with freeze(on_miss="warn") as frozen:
            output = network.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens,
                do_sample=bool(sampling), num_beams=1, num_return_sequences=1, streamer=clock,
                **sampling,
            )  # fmt: skip
    except (WarmupError, hf.OutOfPagesError, torch.OutOfMemoryError) as error:
        say(f"error: {error}")
        return 1
    print(file=stream)
    first, rate = clock.first_token_seconds, clock.tokens_per_second
    pace = f"{rate:.1f} tokens/s" if rate else "no more tokens"
    say(
        f"On {network.device}: load {load_seconds:.1f} s, warmup {report.seconds:.1f} s, "
        f"first token {first:.2f} s, then {pace}, {len(frozen.misses)} late compiles"
    )
    if json:
        print_json(
            {
                "version": VERSION,
                "text": tokenizer.decode(output[0, length:], skip_special_tokens=True),
                "device": str(network.device),
                "prompt_tokens": length,
                "new_tokens": output.shape[1] - length,
                "load_seconds": load_seconds,
                "warmup_seconds": report.seconds,
                "first_token_seconds": first,
                "tokens_per_second": rate,
                "late_compiles": len(frozen.misses),
            }
        )
    return 0
