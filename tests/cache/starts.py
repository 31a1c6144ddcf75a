"""Warmups in processes of their own, forked so that each need not import torch again."""

import json
import multiprocessing
import os
import time
from pathlib import Path

import glowplug as gp

SPEC = gp.GemmSpec(128, 1024, format="fp8_block")
CONTEXT = multiprocessing.get_context("forkserver")
# One that is not installed is passed over.
CONTEXT.set_forkserver_preload(
    [__name__, "triton.compiler", "glowplug.hf", "transformers.models.llama.modeling_llama"]
)


def warm(folder, **options):
    """Two small binaries. A quantized layer would have a third, for reloads."""
    defaults = {"target": "sm120", "backend": "triton", "max_tokens": 1, "cache_dir": folder}
    report = gp.warm_up(gp.GemmSpec(128, 1024), **defaults | options)
    return [report.compiled, report.cached]


def _main(pipe, environment, function, arguments, options):
    os.environ.update(environment)
    pipe.send_bytes(json.dumps(function(*arguments, **options)).encode())


class Start:
    def __init__(self, function, *arguments, environment=(), **options):
        self._pipe, theirs = CONTEXT.Pipe(duplex=False)
        arguments = theirs, {**os.environ, **dict(environment)}, function, arguments, options
        self.process = CONTEXT.Process(target=_main, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def result(self):
        assert self._pipe.poll(300), "the process hangs"
        answer = json.loads(self._pipe.recv_bytes())
        self.process.join()
        return answer

    def kill_after(self, seconds):
        time.sleep(seconds)
        self.process.kill()
        self.process.join()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
