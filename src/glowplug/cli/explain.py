"""`glowplug explain`."""

from dataclasses import asdict
from typing import Any

from glowplug._util.text import printable
from glowplug.backends.base import Route
from glowplug.backends.triton.tables import architectures, load_table
from glowplug.cli import options
from glowplug.cli.output import print_json, print_table
from glowplug.errors import NoBackendError
from glowplug.jit.runtime import Runtime
from glowplug.models import LayerGroup, read_model
from glowplug.selection import check_backend_choice, select_on

VERSION = 1


@options.with_settings
def explain(
    settings: options.Settings,
    model: options.Model,
    target: options.Target = None,
    backend: options.Backend = "auto",
    tables: options.Tables = None,
    json: options.Json = False,
) -> None:
    """Show each layer's back end, and why not the others."""
    check_backend_choice(backend)
    options.use_tables(tables)
    specs = read_model(model, **settings)
    runtime = options.choose_runtime(target)
    layers = [_describe(group, runtime, backend) for group in specs.layers]
    measured_on = _measured_on(runtime.target.arch)
    if json:
        unsupported = [{"name": name, "reason": why} for name, why in specs.unsupported.items()]
        head: dict[str, Any] = {
            "version": VERSION,
            "model": specs.name,
            "target": runtime.target.name,
        }
        head["measured_on"] = measured_on
        print_json({**head, "layers": layers, "unsupported": unsupported})
        return
    print(printable(f"{specs.name} on {runtime.target}"), end="\n\n")
    rows = [
        (
            [str(group.spec), ", ".join(group.names)],
            group.count,
            layer["backend"] or "none",
            [
                *(str(Route(**route)) for route in layer["routes"]),
                *layer["notes"],
                *(f"not {name}: {reason}" for name, reason in layer["rejected"].items()),
            ],
        )
        for group, layer in zip(specs.layers, layers, strict=True)
    ]
    if rows:
        print_table(("layer", "count", "back end", "by token count"), rows)
    if rows and measured_on:
        sources = dict.fromkeys(source or "unmeasured defaults" for source in measured_on.values())
        print("\n" + printable(f"Triton's variants: {'; '.join(sources)}"))
    for name, reason in specs.unsupported.items():
        print(printable(f"unsupported: {name}: {reason}"))


def _measured_on(arch: int) -> dict[str, str | None]:
    sections = load_table(arch).sections if arch in architectures() else {}
    return {name: section.measured_on for name, section in sections.items()}


def _describe(group: LayerGroup, runtime: Runtime, backend: str) -> dict[str, Any]:
    spec = group.spec
    layer = {"op": spec.op, "names": group.names, "spec": spec.to_dict(), "count": group.count}
    try:
        selection = select_on(spec, runtime, backend)
    except NoBackendError as error:
        return layer | {"backend": None, "rejected": error.rejected, "routes": [], "notes": []}
    return layer | {
        "backend": selection.backend,
        "rejected": selection.rejected,
        "routes": [asdict(route) for route in selection.routes],
        "notes": selection.notes,
    }
