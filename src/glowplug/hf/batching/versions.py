"""Which releases of transformers may run continuous batching and the server."""

import os

import transformers

VARIABLE = "GLOWPLUG_UNTESTED_TRANSFORMERS"
TESTED_RELEASES = ((5, 17), (5, 27))
_TESTED_NAMES = " and ".join(f"{major}.{minor}" for major, minor in TESTED_RELEASES)


class UntestedVersionError(RuntimeError):
    """The installed transformers is not one whose internals Glowplug knows."""


def refusal(reason: str) -> UntestedVersionError:
    """Return the error for the installed release. `reason` says what is wrong with it."""
    major, minor = TESTED_RELEASES[-1]
    return UntestedVersionError(
        f"continuous batching on Glowplug is tested with transformers {_TESTED_NAMES} "
        f"(pip install 'transformers=={major}.{minor}.*'), and {transformers.__version__} {reason}"
    )


def _release() -> tuple[int, int]:
    major, minor, *_ = transformers.__version__.split(".")
    return int(major), int(minor)


def is_tested() -> bool:
    return _release() in TESTED_RELEASES


def check_version() -> None:
    """Refuse a release outside the tested range, unless the user has asked to try it."""
    is_in_range = TESTED_RELEASES[0] <= _release() <= TESTED_RELEASES[-1]
    if not is_in_range and os.environ.get(VARIABLE, "").strip() != "1":
        raise refusal(f"is outside that range; set {VARIABLE}=1 to try it")
