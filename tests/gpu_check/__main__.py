"""Check Glowplug on this machine's GPU. Run it through `make gpu-check` or `scripts/gpu-check`."""

import argparse
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.gpu_check import dependencies

ROOT = Path(__file__).resolve().parents[2]
STAGE_NAMES = ("values", "speed", "end-to-end")
# Stopping the processes takes up to 25 s more, which keeps a stage under 5 minutes.
DEFAULT_LIMIT_SECONDS = 270
_INTERRUPTED = 130


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the results and the log go")
    parser.add_argument("stages", nargs="*", help=f"{', '.join(STAGE_NAMES)}; by default all")
    parser.add_argument(
        "--limit", type=int, default=DEFAULT_LIMIT_SECONDS, help="seconds for each stage"
    )
    options = parser.parse_args(arguments)
    for name in options.stages:
        if name not in STAGE_NAMES:
            parser.error(f"unknown stage {name!r}; choose from {', '.join(STAGE_NAMES)}")
    if options.limit <= 0:
        parser.error(f"the limit must be positive, got {options.limit}")
    return options


def main(arguments):
    options = parse_arguments(arguments)
    stage_names = options.stages or STAGE_NAMES
    dependencies.exit_if_missing()
    # The seconds that importing torch takes count towards the first stage's limit.
    start = time.monotonic()
    gpu = find_gpu()
    dependencies.exit_if_unusable()
    if "end-to-end" in stage_names:
        dependencies.warn_if_no_transformers()
    from tests.gpu_check.record import Record

    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    use_build_caches()
    if not options.stages:
        (folder / "gpu-check.log").unlink(missing_ok=True)
    status = 0
    with open(folder / "gpu-check.log", "a") as log:
        for name in stage_names:
            record = Record(name, folder, log, gpu, start=start, limit=options.limit)
            status = max(status, run_stage(name, record))
            if status == _INTERRUPTED:
                break
            start = time.monotonic()
    return status


def find_gpu():
    from glowplug.target import Target

    gpu = Target.detect()
    if gpu is None:
        sys.exit("gpu-check needs an NVIDIA GPU, and torch finds none")
    return gpu


def use_build_caches():
    """The stages share what they compile, in the checkout and never in the user's own caches."""
    cache = os.environ.setdefault("GLOWPLUG_TEST_CACHE_DIR", str(ROOT / "build" / "gpu-cache"))
    os.environ["GLOWPLUG_CACHE_DIR"] = cache
    os.environ["TRITON_CACHE_DIR"] = str(ROOT / "build" / "gpu-cache-triton")


def run_stage(name, record):
    """Return the stage's exit status. Its result is written however it ends."""
    from tests.gpu_check.stages import STAGES

    with TemporaryDirectory(prefix="glowplug-", ignore_cleanup_errors=True) as scratch:
        # A process that is killed leaves its temporary files behind.
        os.environ["TMPDIR"] = scratch
        try:
            STAGES[name](record, Path(scratch))
        except KeyboardInterrupt:
            record.finish("the run was interrupted")
            return _INTERRUPTED
        except Exception as error:
            traceback.print_exc()
            record.finish(f"the check itself failed: {error!r}")
            return 1
        return 0 if record.finish() else 1


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
