"""All contact with the private parts of transformers' server.

The server has no hook for a loader, so its parts are put together here, with the one that loads
models replaced. It comes in two designs:

    5.17   one process, whose `ModelManager` loads models
    5.27   the model in a process of its own, which is sent a `ModelLoader`

In both, a request is checked before transformers' handler sees it, and gets its settings where the
handler starts to generate.
"""

import asyncio
import inspect
import logging
import multiprocessing
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from importlib import import_module
from typing import Any

import torch
from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from tqdm import tqdm  # type: ignore[import-untyped]

from glowplug.hf.batching.internals import fatal_error
from glowplug.hf.batching.versions import check_version, refusal
from glowplug.hf.serving.answers import StreamError, join_stream
from glowplug.hf.serving.engine import Engine, ServedModel
from glowplug.hf.serving.requests import Request, RequestRules
from glowplug.hf.serving.stop_strings import StoppingStreamer
from glowplug.hf.text import load_tokenizer
from glowplug.warmup import WarmupError

# The other routes load or unload models, or run the model outside the batch.
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")
# Errors whose message says it all, so that they need no traceback.
_BAD_INPUT = (TypeError, ValueError)
_FAILURES = (OSError, MemoryError, WarmupError, torch.OutOfMemoryError)
_SECONDS_TO_EXIT = 5
# By then, a cancelled request has long left the batch.
_SECONDS_TO_FORGET = 60
# The handler of each route, and the field that holds its prompt.
_HANDLERS = {
    "chat_handler": ("chat_completion", "ChatCompletionHandler", "messages"),
    "completion_handler": ("completion", "CompletionHandler", "prompt"),
    "response_handler": ("response", "ResponseHandler", "input"),
}
# The request that the running task answers.
_request: ContextVar[Request] = ContextVar("request")


@dataclass(frozen=True)
class Server:
    """An app that is ready for requests. `has_failed` tells if its model can no longer run."""

    app: FastAPI
    has_failed: Callable[[], bool]


def _part(module_name: str, name: str, *members: str) -> Any:
    """Return a class or function of the server, which must have the members that we rely on."""
    try:
        part = getattr(import_module(f"transformers.cli.serving.{module_name}"), name)
        for member in members:
            getattr(part, member)
    except (AttributeError, ModuleNotFoundError) as error:
        if isinstance(error, ImportError) and not str(error.name).startswith("transformers"):
            raise
        raise refusal(f"has a server of another design ({error})") from error
    return part


@contextmanager
def open_server(served: ServedModel) -> Iterator[Server]:
    """Load, warm up and freeze the model, and stop it at the end of the block."""
    check_version()
    tokenizer = load_tokenizer(served.name)
    has_loader = hasattr(import_module("transformers.cli.serving.model_manager"), "ModelLoader")
    open_design = _with_model_process if has_loader else _in_one_process
    with open_design(served, tokenizer) as server:
        yield server


@dataclass(frozen=True)
class _CheckedHandler:
    """Stands in for the handler of a route."""

    handler: Any
    prompt_field: str
    rules: RequestRules

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        request = self.rules.read(body)
        if self.prompt_field not in request.body:
            raise ValueError(f"the request needs the field {self.prompt_field}")
        if request.stop and self.prompt_field == "input":
            raise ValueError("/v1/responses does not support stop")
        _request.set(request)
        if request.body["stream"] or not request.stop:
            return await self.handler.handle_request(request.body, request_id)
        # Only a stream shows the text in time to stop.
        streamed = request.body | {"stream": True, "stream_options": {"include_usage": True}}
        response = await self.handler.handle_request(streamed, request_id)
        try:
            return JSONResponse(await join_stream(response.body_iterator))
        except StreamError as error:
            raise HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, str(error)) from error


def _with_stop_strings(queue: asyncio.Queue[Any], streamer: Any) -> tuple[asyncio.Queue[Any], Any]:
    stop = _request.get().stop
    return queue, StoppingStreamer(queue, streamer, stop) if stop else streamer


def _build_app(model_manager: Any, generation_state: Any, rules: RequestRules) -> FastAPI:
    build_server = _part("server", "build_server")
    parameters = inspect.signature(build_server).parameters
    # The handlers of the routes that are dropped are never called.
    arguments: dict[str, Any] = {name: None for name in parameters if name.endswith("_handler")}
    for argument, (module_name, class_name, prompt_field) in _HANDLERS.items():
        handler = _part(module_name, class_name, "handle_request")(model_manager, generation_state)
        arguments[argument] = _CheckedHandler(handler, prompt_field, rules)
    if "generation_state" in parameters:
        arguments["generation_state"] = generation_state
    app: FastAPI = build_server(model_manager, **arguments)
    app.router.routes[:] = [each for each in app.routes if getattr(each, "path", None) in ROUTES]
    # A chat template raises on messages that it does not take, such as roles out of turn.
    for error_class in ValueError, TemplateError, HTTPException:
        app.add_exception_handler(error_class, _answer_with_error)
    return app


async def _answer_with_error(_: Any, error: Exception) -> JSONResponse:
    """Give the message in OpenAI's format, the only one that its client shows."""
    message, status_code = str(error), int(HTTPStatus.BAD_REQUEST)
    if isinstance(error, HTTPException):
        message, status_code = error.detail, error.status_code
    is_ours = status_code >= HTTPStatus.INTERNAL_SERVER_ERROR
    kind = "server_error" if is_ours else "invalid_request_error"
    body = {"error": {"message": message, "type": kind}}
    return JSONResponse(body, status_code=status_code)


# The design with a process for the model


class _Loader:
    """Takes the place of `ModelLoader`. Whatever id it is given, it loads the served model."""

    def __init__(self, served: ServedModel, tokenizer: Any) -> None:
        self._served = served
        self._tokenizer = tokenizer
        self._show_warning = warnings.showwarning
        self._engine: Engine | None = None
        # In shared memory, for the model's process to write.
        self.max_len = multiprocessing.RawValue("q")
        self.vocab_size = multiprocessing.RawValue("q")

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        stock_loader = _part("model_manager", "ModelLoader", "load_config")(trust_remote_code=False)
        config, generation_config = stock_loader.load_config(self._served.name)
        return config, generation_config

    def load_processor(self, model_id: str) -> Any:
        # With a tokenizer, the server takes only text, and so fetches no URL for a request.
        return self._tokenizer

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        """This runs in the model's process."""
        warnings.showwarning = self._show_warning
        # tqdm's own lock is a semaphore, which Python reports as leaked when this process is ended.
        tqdm.set_lock(threading.RLock())
        try:
            engine = self._engine = Engine(self._served)
        except (*_BAD_INPUT, *_FAILURES) as error:
            # The server would log a traceback, besides sending the message to our process.
            logging.getLogger("transformers.cli.serving.model_manager").disabled = True
            kind = ValueError if isinstance(error, _BAD_INPUT) else OSError
            raise kind(str(error)) from error
        self.max_len.value, self.vocab_size.value = engine.max_len, engine.vocab_size
        return engine.model, self._tokenizer


@contextmanager
def _with_model_process(served: ServedModel, tokenizer: Any) -> Iterator[Server]:
    _part("model_manager", "ModelLoader", "load_processor", "load_model_and_processor")
    manager_class = _part(
        "model_manager", "ModelManager", "preload_engine", "get_engine", "is_dead"
    )
    _part("model_manager", "EngineClient", "generate_streaming", "generate_non_streaming")
    loader = _Loader(served, tokenizer)
    state = _part("utils", "GenerationState")(continuous_batching=True)
    earlier_children = set(multiprocessing.active_children())
    try:
        try:
            # With `force_model`, it refuses other names, and never unloads this one.
            manager = manager_class(loader, state, force_model=served.name)
        except RuntimeError as error:
            # Only the name of the error's class comes back from the other process.
            kind, _, message = str(error).partition(": ")
            if kind == "ValueError":
                raise ValueError(message) from None
            raise OSError(message if kind == "OSError" else str(error)) from None
        client = manager.get_engine(None)
        rules = RequestRules(
            loader.vocab_size.value, loader.max_len.value, client.generation_config
        )
        _apply_settings_in(client, rules)
        yield Server(_build_app(manager, state, rules), has_failed=lambda: bool(manager.is_dead))
    finally:
        for process in set(multiprocessing.active_children()) - earlier_children:
            process.terminate()
            process.join(_SECONDS_TO_EXIT)
            process.kill()
            process.join()


def _apply_settings_in(client: Any, rules: RequestRules) -> None:
    """Make an `EngineClient` send each request with the settings that `rules` have given it."""
    start_stream, generate_whole = client.generate_streaming, client.generate_non_streaming

    def apply_settings(inputs: Any, settings: dict[str, Any]) -> None:
        # In place, since the handler reads the limit afterwards, to tell why the answer has ended.
        request = _request.get()
        settings["max_new_tokens"] = rules.max_new_tokens(request, inputs["input_ids"])
        settings.update(request.sampling, do_sample=True)

    def generate_streaming(inputs: Any, settings: dict[str, Any], **options: Any) -> Any:
        apply_settings(inputs, settings)
        return _with_stop_strings(*start_stream(inputs, settings, **options))

    def generate_non_streaming(inputs: Any, settings: dict[str, Any]) -> Any:
        apply_settings(inputs, settings)
        return generate_whole(inputs, settings)

    client.generate_streaming = generate_streaming
    client.generate_non_streaming = generate_non_streaming


# The design with one process


@contextmanager
def _in_one_process(served: ServedModel, tokenizer: Any) -> Iterator[Server]:
    loading_methods = "load_model_and_processor", "process_model_name", "get_gen_models"
    manager_class: Any = _part("model_manager", "ModelManager", *loading_methods)
    state_class: Any = _part("utils", "GenerationState", "get_manager")
    engine = Engine(served)
    rules = RequestRules(engine.vocab_size, engine.max_len, engine.model.generation_config)

    class OneModel(manager_class):  # type: ignore[misc]
        def load_model_and_processor(self, *_: Any, **__: Any) -> tuple[Any, Any]:
            return engine.model, tokenizer

        def process_model_name(self, model_id: str) -> str:
            return served.name

        def get_gen_models(self) -> list[dict[str, Any]]:
            return [{"id": served.name, "object": "model", "created": 0, "owned_by": ""}]

    try:
        batcher = _make_batcher(engine.manager, rules)
        batcher.init_cb(engine.model, engine.model.generation_config)
        state = state_class(continuous_batching=True)
        state.get_manager = lambda *_, **__: batcher
        state.is_cb_alive = batcher.is_alive
        app = _build_app(OneModel(force_model=served.name), state, rules)
        yield Server(app, has_failed=lambda: fatal_error(engine.manager) is not None)
    finally:
        engine.close()


def _make_batcher(manager: Any, rules: RequestRules) -> Any:
    """Return a `CBGenerateManager` that gives each request the settings that `rules` have."""
    methods = "init_cb", "generate_streaming", "generate_non_streaming"
    batcher_class: Any = _part("utils", "CBGenerateManager", *methods)
    add_request, cancel_request = manager.add_request, manager.cancel_request

    def prepare(model: Any, tokenizer: Any, inputs: Any, config: Any) -> tuple[Any, ...]:
        # In place, since the handler reads the limit afterwards, to tell why the answer has ended.
        config.max_new_tokens = rules.max_new_tokens(_request.get(), inputs["input_ids"])
        # The handler's id comes from a header, so two requests may have the same.
        return model, tokenizer, inputs, config, str(uuid.uuid4())

    class Batcher(batcher_class):  # type: ignore[misc]
        def generate_streaming(self, *arguments: Any, request_id: str, **options: Any) -> Any:
            return _with_stop_strings(*super().generate_streaming(*prepare(*arguments), **options))

        def generate_non_streaming(self, *arguments: Any, request_id: str) -> Any:
            return super().generate_non_streaming(*prepare(*arguments))

    def add_with_sampling(input_ids: list[int], **options: Any) -> Any:
        """This design would send the manager none of a request's sampling settings."""
        return add_request(input_ids, **options, **_request.get().sampling)

    def cancel_and_forget(request_id: str) -> None:
        """transformers would keep a cancelled request's callback for ever."""
        cancel_request(request_id)
        forget = manager.output_router.result_handlers.pop
        asyncio.get_running_loop().call_later(_SECONDS_TO_FORGET, forget, request_id, None)

    manager.add_request, manager.cancel_request = add_with_sampling, cancel_and_forget
    return Batcher()
