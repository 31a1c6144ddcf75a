"""`glowplug generate`."""

import sys
import time
import unicodedata
from dataclasses import dataclass
from typing import Annotated, Any, TextIO

import torch
from typer import Option

from glowplug._util.checks import check_count, check_positive
from glowplug._util.integers import next_power_of_two
from glowplug._util.memory_holders import holders_of
from glowplug._util.text import printable
from glowplug.cli import loading, options, status, torchrun
from glowplug.cli.messages import say_error
from glowplug.cli.output import print_json, say
from glowplug.parallel.ranks import RankGroup
from glowplug.warmup import WarmupError, WarmupReport
from glowplug.warmup.api import warm_up
from glowplug.warmup.freeze import freeze

# Of the JSON's format.
VERSION = 1
_COMMAND = "generate MODEL --prompt TEXT"
_MAX_NEW_TOKENS = 2**20
_MAX_SEED = 2**63 - 1
# Logits divided by far less would overflow.
_MIN_TEMPERATURE = 1e-6
# The default of `glowplug warmup`, so that the two commands share their binaries.
_MIN_WARM_SEQ_LEN = 32768
# Python calls these unprintable, but text needs them. The last two are the zero-width non-joiner
# and joiner, which Persian, Indic scripts and emoji use.
_HARMLESS_CONTROLS = "\n\t\u200c\u200d"
_SPACE_CATEGORY = "Zs"


def generate(
    model: loading.Model,
    prompt: Annotated[str, Option(help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 128,
    temperature: Annotated[float, Option(help="Sample at this temperature. 0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(help="The seed for sampling.")] = None,
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    method: options.Method = None,
    ignore: options.Ignore = None,
    dtype: loading.Dtype = "bfloat16",
    kv_dtype: loading.KvDtype = None,
    activations: loading.Activations = "auto",
    fuse: Annotated[bool, options.FUSE_FLAG] = True,
    pdl: Annotated[str, options.PDL_FLAG] = "auto",
    batch_invariant: Annotated[bool, options.BATCH_INVARIANT_FLAG] = False,
    backend: options.Backend = "auto",
    device: loading.Device = None,
    tp: Annotated[
        int | None, Option(help="Split the model over this many ranks, which torchrun starts.")
    ] = None,
    expert_parallel: options.ExpertParallel = None,
    timeout: torchrun.Timeout = torchrun.DEFAULT_TIMEOUT_SECONDS,
    cache_dir: options.CacheDir = None,
    tables: options.Tables = None,
    json: options.Json = False,
) -> int:
    """Load a model, warm it up and stream its text."""
    check_count("--max-new-tokens", max_new_tokens, maximum=_MAX_NEW_TOKENS)
    sampling = _sampling_options(temperature)
    if seed is not None:
        check_count("--seed", seed, minimum=0, maximum=_MAX_SEED)
    load_options = loading.load_options(
        quantize=quantize,
        quantize_head=quantize_head,
        method=method,
        ignore=ignore,
        dtype=dtype,
        kv_dtype=kv_dtype,
        activations=activations,
        fuse=fuse,
        pdl=pdl,
        batch_invariant=batch_invariant,
        backend=backend,
        device=device,
        expert_parallel=expert_parallel,
    )
    options.use_tables(tables)
    torchrun.check_tp(_COMMAND, tp)
    try:
        from glowplug.hf import OutOfPagesError
        from glowplug.hf.text import encode, load_tokenizer
    except ImportError as error:
        say_error(error)
        return status.FAILED

    try:
        with torchrun.joining(_COMMAND, tp, device, timeout) as ranks:
            with ranks.together():
                tokenizer = load_tokenizer(model)
                prompt_ids = encode(tokenizer, prompt, chat)
            request = _Request(
                tokenizer=tokenizer,
                prompt_ids=prompt_ids,
                max_new_tokens=max_new_tokens,
                sampling=sampling,
                seed=seed,
                cache_dir=cache_dir,
                # With --json, stdout holds nothing but the JSON.
                stream=sys.stderr if json else sys.stdout,
            )
            summary = _load_and_generate(model, load_options, request, ranks)
            if ranks.rank == 0:
                _say_summary(summary)
                if json:
                    print_json(summary)
    except (WarmupError, OutOfPagesError, torch.OutOfMemoryError) as error:
        say_error(error)
        return status.FAILED
    return status.OK


@dataclass(frozen=True, kw_only=True)
class _Request:
    """What to generate, and the stream that rank 0 prints it to. `prompt_ids` is `[1, tokens]`."""

    tokenizer: Any
    prompt_ids: torch.Tensor
    max_new_tokens: int
    sampling: dict[str, Any]
    seed: int | None
    cache_dir: str | None
    stream: TextIO


def _load_and_generate(
    model: str, load_options: dict[str, Any], request: _Request, ranks: RankGroup
) -> dict[str, Any]:
    """Return the summary, in the form that `--json` prints."""
    from glowplug import hf

    if ranks.size > 1:
        # Each machine has a command line of its own.
        flags = {"--max-new-tokens": request.max_new_tokens, "sampling": request.sampling}
        ranks.check_same({"prompt": request.prompt_ids.tolist(), **flags})
        load_options = load_options | {"device": ranks.device, "group": ranks.group}
    start = time.perf_counter()
    network = hf.load(model, **load_options)
    load_seconds = time.perf_counter() - start
    try:
        return _generate(network, request, ranks, load_seconds)
    finally:
        if ranks.size > 1:
            _drop_graphs(network)


def _generate(
    network: Any, request: _Request, ranks: RankGroup, load_seconds: float
) -> dict[str, Any]:
    from glowplug.hf.text import TokenClock

    prompt_tokens = request.prompt_ids.shape[1]
    _check_vocabulary(request.prompt_ids, vocab_size=network.get_input_embeddings().num_embeddings)
    warmup_report = _warm_up(network, request, may_show_progress=ranks.rank == 0)
    if request.seed is not None:
        torch.manual_seed(request.seed)

    def show(text: str) -> None:
        if ranks.rank == 0:
            _print_generated_text(request.stream, text)

    prompt_ids = request.prompt_ids.to(network.device)
    clock = TokenClock(request.tokenizer, show)
    with freeze(on_miss="warn") as frozen:
        output_ids = network.generate(
            prompt_ids,
            attention_mask=torch.ones_like(prompt_ids),
            max_new_tokens=request.max_new_tokens,
            num_beams=1,
            num_return_sequences=1,
            streamer=clock,
            **request.sampling,
        )
    show("\n")

    new_ids = output_ids[0, prompt_tokens:]
    return {
        "version": VERSION,
        "text": request.tokenizer.decode(new_ids, skip_special_tokens=True),
        "device": str(network.device),
        "ranks": ranks.size,
        "prompt_tokens": prompt_tokens,
        "new_tokens": len(new_ids),
        "load_seconds": load_seconds,
        "warmup_seconds": warmup_report.seconds,
        "first_token_seconds": clock.first_token_seconds,
        "tokens_per_second": clock.tokens_per_second,
        "late_compiles": sum(ranks.gather(len(frozen.misses))),
    }


def _drop_graphs(network: torch.nn.Module) -> None:
    """NCCL cannot end while a CUDA graph holds its collectives, and an error holds the model."""
    for holder in holders_of(network.modules()):
        holder.release_memory()


def _sampling_options(temperature: float) -> dict[str, Any]:
    """Check `--temperature`, and return the arguments of transformers' `generate` for it."""
    if temperature == 0:
        return {"do_sample": False}
    check_positive("--temperature", temperature)
    if temperature < _MIN_TEMPERATURE:
        raise ValueError(f"--temperature must be at least {_MIN_TEMPERATURE}, or 0 for greedy")
    return {"do_sample": True, "temperature": temperature}


def _check_vocabulary(prompt_ids: torch.Tensor, vocab_size: int) -> None:
    largest_id = int(prompt_ids.max())
    if largest_id >= vocab_size:
        raise ValueError(f"the tokenizer gives the token {largest_id}, which the model lacks")


def _warm_up(
    network: torch.nn.Module, request: _Request, *, may_show_progress: bool
) -> WarmupReport:
    """Warm up for one sequence. Sizes are rounded up, so that runs share their binaries."""
    prompt_tokens = request.prompt_ids.shape[1]
    seq_len = next_power_of_two(prompt_tokens + request.max_new_tokens)
    return warm_up(
        network,
        max_tokens=next_power_of_two(prompt_tokens),
        cudagraph_capture_sizes=[1],
        max_seqs=1,
        max_seq_len=max(_MIN_WARM_SEQ_LEN, seq_len),
        cache_dir=request.cache_dir,
        progress=None if may_show_progress else False,
    )


def _print_generated_text(stream: TextIO, text: str) -> None:
    """Print a model's text, with the characters that could act on a terminal spelled out."""
    pieces = []
    for char in text:
        is_harmless = char in _HARMLESS_CONTROLS or unicodedata.category(char) == _SPACE_CATEGORY
        pieces.append(char if is_harmless else printable(char))
    print("".join(pieces), end="", file=stream, flush=True)


def _say_summary(summary: dict[str, Any]) -> None:
    rate = summary["tokens_per_second"]
    pace = f"{rate:.1f} tokens/s" if rate else "no more tokens"
    where = summary["device"] if summary["ranks"] == 1 else f"{summary['ranks']} ranks"
    say(
        f"On {where}: load {summary['load_seconds']:.1f} s, "
        f"warmup {summary['warmup_seconds']:.1f} s, "
        f"first token {summary['first_token_seconds']:.2f} s, then {pace}, "
        f"{summary['late_compiles']} late compiles"
    )
