"""A process that fills b12x's cache for a GPU, by a dry run of the adapter. `pool` starts it.

It reads a JSON job from each line of stdin, and answers each with a line.
"""

import json
import os
import sys
from functools import lru_cache
from typing import Any

import torch

from glowplug.backends.b12x import adapter, dry_run
from glowplug.backends.b12x.base import Bucket
from glowplug.jit.runtime import Runtime
from glowplug.ops import SPECS
from glowplug.target import Target


class _SkipsTriton(Runtime):
    """The parent process builds the plans' Triton binaries."""

    compiles = False


@lru_cache(maxsize=8)
def _trial(plan: Any) -> Any:
    """A trial holds random weights, which the buckets of one plan can share."""
    return plan.trial(checks=False)


def _build(job: dict[str, Any], runtime: Runtime, record: dry_run.Record) -> dict[str, Any]:
    """Run one bucket, and return the binaries that b12x would have launched."""
    plan: Any = adapter(SPECS[job["op"]](**job["spec"]), runtime)
    bucket = Bucket(*job["bucket"])
    record.launches.clear()
    record.compiled.clear()
    _trial(plan).run(bucket)
    return {
        "binaries": {str(path): name for name, path in record.launches if path},
        "compiled": [str(path) for path in record.compiled],
        "scratch_bytes": plan.scratch_bytes(bucket),
    }


@torch.no_grad()
def main() -> None:
    # Compilers print, so only a copy of stdout carries the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    target = Target(**json.loads(sys.argv[1]))
    gpu = torch.device("cuda", int(sys.argv[2]))
    record = dry_run.enter(target, gpu)
    runtime = _SkipsTriton(target, gpu)
    for line in sys.stdin:
        try:
            answer = _build(json.loads(line), runtime, record)
        except Exception as error:
            answer = {"error": f"{error!r:.300}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
