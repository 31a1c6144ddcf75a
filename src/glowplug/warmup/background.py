"""A warmup on a thread of its own."""

import math
import os
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from glowplug._util.threads import start_thread
from glowplug.jit import compiler
from glowplug.jit.guard import excused
from glowplug.warmup.report import WarmupReport
from glowplug.warmup.run import Run


class WarmupHandle:
    """A warmup that runs in the background, as `start_warm_up` returns it.

    `await handle` is `handle.wait()` without blocking the event loop.
    """

    def __init__(self, work: Callable[[], WarmupReport], run: Run) -> None:
        self._run = run
        self._progress = 0.0
        self._process_id = os.getpid()
        self._future: Future[WarmupReport] = Future()
        self._future.set_running_or_notify_cancel()
        # Entered before the thread starts, since the caller's next line may launch a kernel.
        while_running = ExitStack()
        while_running.enter_context(compiler.warming_into(run.folder))

        def main() -> None:
            try:
                with while_running:
                    if not run.frozen:
                        # A `freeze` that begins later is not about this work.
                        while_running.enter_context(excused())
                    report = work()
            except BaseException as error:
                self._future.set_exception(error)
            else:
                self._future.set_result(report)

        start_thread(main, run.cancelled)

    @property
    def done(self) -> bool:
        """Whether it has ended, in any way."""
        return self._future.done()

    @property
    def ready(self) -> bool:
        """Whether it has succeeded, so that nothing more compiles."""
        return self._future.done() and self._future.exception() is None

    @property
    def progress(self) -> float:
        """The share of its steps that are done. It never falls, and is 1 only when `ready`."""
        # The total can grow, and the extra step keeps the share below 1 until the very end.
        share = self._run.steps_done / (self._run.total_steps + 1)
        self._progress = max(self._progress, share)
        return 1.0 if self.ready else self._progress

    def wait(self, timeout: float | None = None) -> WarmupReport:
        """Return the report, or raise what `warm_up` would.

        Raises:
            TimeoutError: if it is still running after `timeout` seconds.
            concurrent.futures.CancelledError: after `cancel`.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must not be negative, got {timeout}")
        if os.getpid() != self._process_id and not self.done:
            raise RuntimeError("the warmup runs in the process that this one was forked from")
        try:
            self._future.exception(None if timeout == math.inf else timeout)
        except TimeoutError:
            raise TimeoutError(
                f"the warmup is {self.progress:.0%} done after {timeout} s"
            ) from None
        return self._future.result()

    def cancel(self) -> None:
        """Begin nothing more. The binaries that are finished stay in the cache."""
        self._run.cancelled.set()

    def __await__(self) -> Generator[Any, None, WarmupReport]:
        return self._result().__await__()

    async def _result(self) -> WarmupReport:
        import asyncio

        # The error is not passed through the loop, where a cancelled warmup would cancel the task.
        ended: Future[None] = Future()
        ended.set_running_or_notify_cancel()
        self._future.add_done_callback(lambda _: ended.set_result(None))
        await asyncio.wrap_future(ended)
        return self._future.result()
