"""Tell whether a function is the one that its library shipped, or somebody's wrapper or patch."""

from typing import Any

# transformers decorates its functions from these packages too.
_DECORATING_PACKAGES = ("torch", "kernels")


def is_defined_in(function: Any, module_name: str) -> bool:
    """Whether `function` is of that Python module, with no wrappers but its library's own."""
    trusted_packages = (module_name.partition(".")[0], *_DECORATING_PACKAGES)
    while True:
        # `functools.wraps` copies `__module__` to a wrapper, but not `__globals__`.
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if not hasattr(function, "__wrapped__"):
            return bool(home == module_name)
        if home.partition(".")[0] not in trusted_packages:
            return False
        function = function.__wrapped__


def is_transformers_code(function: Any) -> bool:
    """Whether a function or method is one of transformers', with no wrappers but its own."""
    module_name = getattr(function, "__module__", None) or ""
    return module_name.startswith("transformers.") and is_defined_in(function, module_name)
