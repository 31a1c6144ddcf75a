"""`glowplug serve`."""

import gc
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Annotated, Any

import torch
from typer import Option

from glowplug._util.checks import check_count
from glowplug.cli import loading, options, status, torchrun
from glowplug.cli.output import say
from glowplug.warmup import WarmupError

_PACKAGES = ("transformers", "fastapi", "openai", "uvicorn")
_MAX_PORT = 2**16 - 1
# How long open requests may go on after Ctrl-C or SIGTERM.
_GRACE_SECONDS = 5


def serve(
    model: loading.Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on. 0 takes a free one.")] = 8000,
    max_tokens: options.MaxTokens = None,
    max_seqs: options.MaxSeqs = None,
    cache_tokens: Annotated[
        int | None, Option(help="The KV cache's size. Default: by the free memory.")
    ] = None,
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
    cache_dir: options.CacheDir = None,
    tables: options.Tables = None,
) -> int:
    """Load a model, warm it up and serve it with the OpenAI API."""
    if (num_ranks := torchrun.own_launch().size) > 1:
        raise ValueError(
            f"serve runs on one rank and takes no --tp, but torchrun has started {num_ranks}. Run "
            "it without torchrun. Of the commands, generate runs a model on several GPUs"
        )
    check_count("--port", port, minimum=0, maximum=_MAX_PORT)
    sizes = {"--max-tokens": max_tokens, "--max-seqs": max_seqs, "--cache-tokens": cache_tokens}
    for flag, size in sizes.items():
        if size is not None:
            check_count(flag, size)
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
        cache_tokens=cache_tokens,
    )
    options.use_tables(tables)
    if cache_dir is not None:
        # In the environment, since the model may get a process of its own.
        os.environ["GLOWPLUG_CACHE_DIR"] = cache_dir
    missing = [name for name in _PACKAGES if find_spec(name) is None]
    if missing:
        say(f"error: serving needs {', '.join(missing)}: pip install 'glowplug[serve]'")
        return status.FAILED

    # The port comes first, so that a busy one is known before the model loads.
    with _listen(host, port) as listener:
        try:
            with _sigterm_as_ctrl_c():
                return _load_and_serve(listener, model, load_options, max_tokens, max_seqs)
        except KeyboardInterrupt:
            pass
    # The exit skips finalizers, and Python would warn of the queues to the model's process.
    gc.collect()
    return status.INTERRUPTED


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        is_unknown_host = isinstance(error, socket.gaierror)
        reason = error.strerror if is_unknown_host else os.strerror(error.errno or 0)
        raise OSError(f"cannot listen on {host}, port {port}: {reason}") from error
    # Connections inherit this. Without it, a streamed token would wait for the next ones.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _load_and_serve(
    listener: socket.socket,
    model: str,
    load_options: dict[str, Any],
    max_tokens: int | None,
    max_seqs: int | None,
) -> int:
    from glowplug.hf.batching.versions import UntestedVersionError
    from glowplug.hf.serving.engine import ServedModel
    from glowplug.hf.serving.internals import open_server

    say(f"Loading and warming up {model}")
    try:
        with open_server(ServedModel(model, load_options, max_tokens, max_seqs)) as server:
            _answer_requests(server, listener, model)
            if server.has_failed():
                say("error: the model has stopped, with the error above")
                return status.FAILED
            say("Stopped.")
    except (UntestedVersionError, WarmupError, MemoryError, torch.OutOfMemoryError) as error:
        say(f"error: {error}")
        return status.FAILED
    return status.OK


def _answer_requests(server: Any, listener: socket.socket, model: str) -> None:
    """Return on Ctrl-C or SIGTERM, or when the model has failed."""
    import uvicorn

    async def stop_if_failed() -> None:
        if server.has_failed():
            http_server.should_exit = True

    config = uvicorn.Config(
        server.app,
        log_level="warning",
        callback_notify=stop_if_failed,
        timeout_notify=1,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    http_server = uvicorn.Server(config)
    host, port, *_ = listener.getsockname()
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    # uvicorn raises the signal again once it has shut down.
    with suppress(KeyboardInterrupt):
        say(f"Serving {model} at http://{host}:{port}/v1")
        http_server.run(sockets=[listener])
