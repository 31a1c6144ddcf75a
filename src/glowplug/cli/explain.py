"""`glowplug explain`."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

from typer import Option

from glowplug._util.checks import check_count
from glowplug.backends.base import Route
from glowplug.backends.triton.tables import architectures, load_table
from glowplug.cache.folders import cache_folder
from glowplug.cli import options
from glowplug.cli.explain_choices import ChoicesExplanation
from glowplug.cli.explain_step import StepExplanation
from glowplug.cli.output import print_json, print_line, print_table
from glowplug.errors import NoBackendError
from glowplug.jit.runtime import Runtime
from glowplug.models import LayerGroup, read_model
from glowplug.ops import GemmSpec, MoeSpec
from glowplug.ops.torch_ops import TorchOpsSpec
from glowplug.selection import BackendChoice, select_on, use_choices
from glowplug.tuning.records import choices_of, read_records

# Of the JSON's format.
VERSION = 1


@options.with_settings
def explain(
    settings: options.Settings,
    model: options.Model,
    target: options.Target = None,
    backend: options.Backend = "auto",
    context: Annotated[
        int, Option(help="The sequence's length in the decode step that is counted.")
    ] = 4096,
    max_tokens: options.MaxTokens = None,
    max_seqs: options.MaxSeqs = None,
    max_seq_len: options.MaxSeqLen = None,
    tables: options.Tables = None,
    cache_dir: options.CacheDir = None,
    json: options.Json = False,
) -> None:
    """Show each layer's back end, the fused blocks, a step's costs and the memory needed."""
    check_count("--context", context)
    backend_choice = options.parse_backend(backend)
    options.use_tables(tables)
    specs = read_model(model, **settings)
    limits = options.with_limits(
        specs.limits, max_tokens=max_tokens, max_seqs=max_seqs, max_seq_len=max_seq_len
    )
    runtime = options.choose_runtime(target)
    stored = read_records(cache_folder(cache_dir), runtime.target)
    use_choices(runtime, choices_of(stored))
    explanations = [_explain(group, runtime, backend_choice) for group in specs.layers]
    if any(isinstance(group.spec, TorchOpsSpec) for group in specs.layers):
        explanations = [_with_torch_ops(explanation) for explanation in explanations]
    explanations = [_with_expert_split(each, settings["tp"]) for each in explanations]
    measured_on = _where_variants_were_measured(runtime.target.arch)
    choices = ChoicesExplanation(specs, runtime, backend_choice, stored)
    step = StepExplanation(specs, runtime, backend_choice, limits, context, choices.followed)

    if json:
        unsupported = [{"name": name, "reason": why} for name, why in specs.unsupported.items()]
        print_json(
            {
                "version": VERSION,
                "model": specs.name,
                "target": runtime.target.name,
                "measured_on": measured_on,
                "layers": [explanation.to_dict() for explanation in explanations],
                "unsupported": unsupported,
                "kept": [{"name": name, "reason": why} for name, why in specs.kept.items()],
                "ignored": [_group_dict(group) for group in specs.ignored],
                **choices.to_dict(),
                **step.to_dict(),
            }
        )
        return

    print_line(f"{specs.name} on {runtime.target}")
    print()
    if explanations:
        header = ("layer", "count", "back end", "by token count")
        print_table(header, [explanation.to_row() for explanation in explanations])
        _print_variant_sources(measured_on)
        choices.print()
        step.print()
    for group in specs.ignored:
        print_line(f"ignored: {', '.join(group.names)}: {group.count} of {group.spec}")
    for name, reason in specs.kept.items():
        print_line(f"kept: {name}: {reason}")
    for name, reason in specs.unsupported.items():
        print_line(f"unsupported: {name}: {reason}")


def _group_dict(group: LayerGroup) -> dict[str, Any]:
    spec = group.spec
    return {"op": spec.op, "names": group.names, "spec": spec.to_dict(), "count": group.count}


@dataclass(frozen=True)
class _Explanation:
    """What selection made of a group of equal layers.

    backend: None if every back end refused.
    rejected: the reason of each back end that refused.
    routes: empty if the plan does not say what runs at which token counts.
    """

    group: LayerGroup
    backend: str | None
    rejected: dict[str, str]
    routes: tuple[Route, ...] = ()
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {
            **_group_dict(self.group),
            "backend": self.backend,
            "rejected": self.rejected,
            "routes": [asdict(route) for route in self.routes],
            "notes": self.notes,
        }

    def to_row(self) -> list[object]:
        layer = [str(self.group.spec), ", ".join(self.group.names)]
        details = [str(route) for route in self.routes]
        details += self.notes
        details += [f"not {name}: {reason}" for name, reason in self.rejected.items()]
        return [layer, self.group.count, self.backend or "none", details]


def _explain(group: LayerGroup, runtime: Runtime, backend: BackendChoice) -> _Explanation:
    try:
        selection = select_on(group.spec, runtime, backend)
    except NoBackendError as error:
        return _Explanation(group, backend=None, rejected=error.rejected)
    return _Explanation(
        group,
        backend=selection.backend,
        rejected=selection.rejected,
        routes=selection.routes,
        notes=selection.notes,
    )


def _with_torch_ops(explanation: _Explanation) -> _Explanation:
    """In a batch-invariant model, say what runs a layer that stays an `nn.Linear`."""
    spec = explanation.group.spec
    if not isinstance(spec, GemmSpec) or spec.batch_invariant:
        return explanation
    note = "it keeps its dense weight, and the batch-invariant torch ops take over its product"
    return replace(explanation, notes=(*explanation.notes, note))


def _with_expert_split(explanation: _Explanation, tp: int | None) -> _Explanation:
    """Say how ranks share the experts of an MoE layer. The spec is that of one rank."""
    spec = explanation.group.spec
    if not isinstance(spec, MoeSpec):
        return explanation
    own_experts, own_width = spec.num_experts, spec.intermediate_size
    if spec.global_experts and spec.global_experts > own_experts:
        note = f"split by expert: a rank holds {own_experts} of {spec.global_experts} experts whole"
    elif tp is not None and tp > 1:
        note = f"split by width: a rank holds {own_width} of each expert's {own_width * tp}"
    else:
        return explanation
    return replace(explanation, notes=(note, *explanation.notes))


def _where_variants_were_measured(arch: int) -> dict[str, str | None]:
    """Return the `measured_on` of each section of the variant table. None marks a guess."""
    if arch not in architectures():
        return {}
    return {name: section.measured_on for name, section in load_table(arch).sections.items()}


def _print_variant_sources(measured_on: dict[str, str | None]) -> None:
    if not measured_on:
        return
    sources = [source or "unmeasured defaults" for source in measured_on.values()]
    print()
    print_line(f"Triton's variants: {'; '.join(dict.fromkeys(sources))}")
