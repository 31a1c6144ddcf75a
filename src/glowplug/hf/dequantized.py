"""Report the modules that a checkpoint stores quantized, and that stay transformers' own.

`WeightManager` dequantizes their weights as it loads them.
"""

from collections.abc import Collection, Iterator, Sequence

from torch import nn

from glowplug._util.module_patterns import first_match
from glowplug.hf.report import ConversionReport

_NOTE = "its stored weight is dequantized"


def report_dequantized(
    model: nn.Module,
    report: ConversionReport,
    quantized_paths: Collection[str],
    ignore: Sequence[str],
) -> None:
    """Add them to a report that has the result of planning in it."""
    converted = set(report.converted)
    for path, module in dict(_modules_that_hold(model, quantized_paths)).items():
        if path in converted:
            continue
        pattern = first_match(path, ignore)
        if pattern is not None:
            report.kept[path] = f"it matches the ignore pattern {pattern!r}; {_NOTE}"
        elif isinstance(module, nn.Embedding):
            # This costs memory, but no time.
            report.kept[path] = f"an embedding only looks up rows; {_NOTE}"
        else:
            reason = report.kept.get(path, f"no Glowplug layer replaces {type(module).__name__}")
            report.add_unsupported(path, f"{reason}; {_NOTE}")


def _modules_that_hold(
    model: nn.Module, stored_paths: Collection[str]
) -> Iterator[tuple[str, nn.Module]]:
    modules = dict(model.named_modules())
    for stored_path in sorted(stored_paths):
        path = stored_path
        while path not in modules:
            path = path.rpartition(".")[0]
        dimensions = {parameter.ndim for parameter in modules[path].parameters(recurse=False)}
        # A checkpoint has names under a module of experts, which holds them stacked.
        holds_weight = 3 in dimensions or (path == stored_path and 2 in dimensions)
        if holds_weight:
            yield path, modules[path]
