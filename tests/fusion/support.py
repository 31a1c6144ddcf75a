"""A back end from outside, whose plans have only what `Plan` declares."""

from contextlib import contextmanager

import glowplug as gp
from glowplug.backends import registry
from glowplug.extend import Backend, Plan, unregister_backend


class OutsidePlan(Plan):
    """Computes what the torch back end does, and counts its calls."""

    def __init__(self, spec, runtime, calls):
        super().__init__(spec, runtime)
        self._inner = registry.get_backend("torch").plan(spec, runtime)
        self._calls = calls
        self.layout = self._inner.layout
        self.routes = self._inner.routes

    def run(self, buffers, x, *others):
        assert self.spec.op != "gemm" or not others, "a GEMM plan takes only its input"
        self._calls.append(self.spec.op)
        return self._inner.run(buffers, x, *others)

    def write(self, *arguments):
        self._inner.write(*arguments)


@contextmanager
def outside_backend():
    """Register it as "outside", ahead of Triton, and yield the ops that it has run."""
    calls = []

    class Outside(Backend):
        def plan(self, spec, runtime):
            return OutsidePlan(spec, runtime, calls)

    gp.register_backend("outside", Outside(), before="triton")
    try:
        yield calls
    finally:
        unregister_backend("outside")
