"""`glowplug quantize`."""

import os
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from glowplug._util.checks import check_device
from glowplug.cli import options, status
from glowplug.cli.output import print_json, say

# Of the JSON's format.
VERSION = 1
# After the first line of progress, the least time between two.
_PROGRESS_SECONDS = 1.0
_MB = 10**6


def quantize(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder or a hub id.")],
    out: Annotated[str, Argument(metavar="OUT", help="A new or empty folder.")],
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    method: options.Method = None,
    ignore: options.Ignore = None,
    activations: Annotated[
        str, Option(help="auto, quantized, or a16 for a checkpoint of quantized weights only.")
    ] = "auto",
    dtype: Annotated[
        str, Option(help="For what stays unquantized: bfloat16, float16, float32 or auto.")
    ] = "bfloat16",
    strict: Annotated[
        bool, Option("--strict", help="Refuse a model that has a part Glowplug cannot run.")
    ] = False,
    max_shard_size: Annotated[
        str | None, Option(help="The size of a file of weights, such as 500MB. Default: 2GB.")
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    subfolder: Annotated[str, Option(help="The folder within MODEL that holds it.")] = "",
    device: Annotated[str, Option(help="Where to quantize.")] = "cpu",
    json: options.Json = False,
) -> int:
    """Write a model as a quantized checkpoint, a layer at a time. It needs no GPU."""
    if quantize is None and quantize_head is None:
        raise ValueError("give a format with --quantize, such as --quantize nvfp4")
    if not out:
        raise ValueError("OUT is empty; name a new folder")
    if check_device(device).type == "meta":
        raise ValueError("the meta device has no values to quantize")
    try:
        from glowplug.hf.hub import HubOptions
        from glowplug.hf.quantizing import quantize_checkpoint
        from glowplug.hf.saving import shard_bytes
    except ImportError as error:
        say(f"error: {error}")
        return status.FAILED

    destination = Path(os.path.expanduser(out))
    max_shard_bytes = shard_bytes("--max-shard-size", max_shard_size)
    progress = _Progress()
    say(f"Reading and checking {model}")
    quantize_checkpoint(
        model,
        destination,
        hub=HubOptions(revision=revision, subfolder=subfolder),
        max_shard_bytes=max_shard_bytes,
        progress=progress,
        quantize=quantize,
        quantize_head=quantize_head,
        method=method or "max",
        ignore=ignore,
        activations=activations,
        dtype=dtype,
        strict=strict,
        device=device,
    )
    num_bytes = sum(path.stat().st_size for path in destination.glob("*.safetensors"))
    say(f"Wrote {destination}: {num_bytes / _MB:,.1f} MB of weights in {progress.seconds:.1f} s")
    if json:
        print_json(
            {
                "version": VERSION,
                "folder": str(destination),
                "files": sorted(os.listdir(destination)),
                "weight_bytes": num_bytes,
                "seconds": progress.seconds,
            }
        )
    return status.OK


class _Progress:
    """Prints whole lines, which suit a log as well as a terminal."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._last_printed = 0.0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def __call__(self, done: int, total: int) -> None:
        seconds = self.seconds
        if done in (0, total) or seconds - self._last_printed >= _PROGRESS_SECONDS:
            self._last_printed = seconds
            say(f"[{done}/{total}] blocks written, {seconds:.0f} s")
