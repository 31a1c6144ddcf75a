"""Run one measurement in a new Python process, which starts cold and can be stopped."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from glowplug.bench.peers.base import Unavailable
from glowplug.tuning.timing import Budget

# The longest that a process may run, even with no budget.
_MAX_SECONDS = 3600


def run_child(
    program: str, request: dict[str, Any], budget: Budget, cache: str | None = None
) -> dict[str, Any]:
    """Run the Python code `program`, and return the JSON on the last line that it prints.

    Args:
        program: The code. It finds `request` as JSON in `sys.argv[1]`.
        request: Its arguments.
        budget: The process is killed when this ends.
        cache: A folder that replaces both our cache and Triton's.

    Raises:
        subprocess.TimeoutExpired: The budget ended.
        Unavailable: The program failed. The message is the last line of its errors.
    """
    finished = subprocess.run(
        # -P keeps the current folder out of sys.path.
        [sys.executable, "-P", "-c", program, json.dumps(request)],
        env=_environment(cache),
        capture_output=True,
        text=True,
        timeout=min(max(budget.left, 0), _MAX_SECONDS),
    )
    if finished.returncode != 0:
        errors = finished.stderr.strip().splitlines()
        raise Unavailable(errors[-1] if errors else f"status {finished.returncode}")
    return json.loads(finished.stdout.splitlines()[-1])


def _environment(cache: str | None) -> dict[str, str]:
    # The child must import this copy of the package, which need not be an installed one.
    paths = [str(Path(__file__).parents[2])]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    if cache is not None:
        environment["GLOWPLUG_CACHE_DIR"] = cache
        environment["TRITON_CACHE_DIR"] = os.path.join(cache, "triton")
    return environment
