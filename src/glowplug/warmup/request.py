"""What a call of `warm_up` asks for: from modules, specs, kernels and model names to units."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from glowplug._util.messages import give_warning
from glowplug.backends import registry as backends
from glowplug.decoder.planning import select_block
from glowplug.errors import UnsupportedWarning
from glowplug.jit.binary import Binary, Kernel
from glowplug.jit.runtime import Runtime, default_runtime, offline_runtime
from glowplug.models import ModelSpecs, read_model
from glowplug.ops import Spec
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits, widest
from glowplug.selection import BackendChoice, select_on, warn_if_slow
from glowplug.target import Target
from glowplug.tuning.report import TuningReport
from glowplug.warmup import history
from glowplug.warmup.gpu import current_gpu
from glowplug.warmup.head_start import cancel_head_start
from glowplug.warmup.kernels import has_meta_kernels, kernel_unit
from glowplug.warmup.measured import MeasuredChoices
from glowplug.warmup.pipelines import units_for_execution_device, without_pipelines
from glowplug.warmup.registry import WarmupRegistry
from glowplug.warmup.report import WarmupError, WarmupReport
from glowplug.warmup.roster import Roster
from glowplug.warmup.run import Run
from glowplug.warmup.scheduler import CountedUnits, list_units, run_units

DEFAULT_TARGET = "sm120"


def runtime_to_build_for(target: str | Target | None) -> Runtime:
    """Return `target`'s runtime, else that of `offline` or the GPU, else the default target's."""
    if target is not None:
        return offline_runtime(Target.parse(target))
    return default_runtime() or offline_runtime(Target.parse(DEFAULT_TARGET))


@dataclass(frozen=True, kw_only=True)
class Request:
    """The checked arguments of `warm_up` that say what to warm.

    Attributes:
        sizes: the fields of `Limits` that the caller gave.
        gpu: the GPU that is current while the request runs, on whichever thread.
        callers_runtime: that of the caller's `offline` or GPU, at the moment of the call.
        tune: the budget of tuning in seconds, or None for none.
    """

    model: Any
    sizes: dict[str, Any]
    target: str | Target | None
    backend: BackendChoice
    registry: WarmupRegistry | None
    settings: dict[str, Any]
    gpu: torch.device | None
    callers_runtime: Runtime | None
    dry_run: bool
    tune: float | None

    def carry_out(self, run: Run) -> WarmupReport:
        with current_gpu(self.gpu):
            with run.ranks.together():
                items = self._read_items()
                choices = MeasuredChoices(self._collect_roster(items), run)
                choices.read()
            self._check_ranks_tune_alike(run)
            choices.agree()
            limits = self._limits(items)
            if run.model_is_split:
                # Ranks replay the same graphs, so they must capture the same.
                run.ranks.check_same(asdict(limits) | {"dry_run": self.dry_run})
            if self.dry_run:
                report = self._list(items, limits, choices, run)
            else:
                report = self._warm(items, limits, choices, run)
                history.remember(choices.roster, limits)
        for item in items:
            if isinstance(item, ModelSpecs):
                report.unsupported |= item.unsupported
        # Specs that all go to the torch back end have no unit that names the target.
        if any(isinstance(item, Spec | BlockSpec | ModelSpecs) for item in items):
            runtime = self._runtime_for_specs()
            report.target = Target.parse(self.target or runtime.target).name
            report.on_gpu = runtime.on_gpu
        return report

    def _check_ranks_tune_alike(self, run: Run) -> None:
        """Ranks that tune take more steps together, and would wait for those that do not."""
        budgets = run.ranks.gather(self.tune)
        if len(set(budgets)) > 1:
            raise ValueError(f"all ranks must give the same tune, got {budgets}")

    def _list(
        self, items: list[Any], limits: Limits, choices: MeasuredChoices, run: Run
    ) -> WarmupReport:
        with run.ranks.together(), choices.in_force_for_now():
            report = list_units(self._collect_units(items, limits).counted())
            report.tuning = self._report_on_stored(choices, limits)
        return report

    def _report_on_stored(self, choices: MeasuredChoices, limits: Limits) -> TuningReport | None:
        stored = list(choices.describe(limits, new={}))
        if not stored and self.tune is None:
            return None
        return TuningReport(budget=self.tune, choices=stored)

    def _warm(
        self, items: list[Any], limits: Limits, choices: MeasuredChoices, run: Run
    ) -> WarmupReport:
        def collect_units() -> CountedUnits:
            units = self._collect_units(items, limits)
            for unit in choices.units_gone_cold():
                # It stands for no layer of this warmup.
                units.add(unit, count=0)
            return units.counted()

        with run.ranks.together():
            choices.put_in_force()
            units = collect_units()
        if self.tune is None:
            report = run_units(units, run)
            report.tuning = self._report_on_stored(choices, limits)
            return report

        # Most starts do not tune, and need not import the search.
        from glowplug.warmup.tune import Tuning

        tuning = Tuning(self.tune, choices, limits, run, collect_units)
        try:
            report = tuning.warm(units)
        except WarmupError as error:
            tuning.add_to(error.report)
            raise
        tuning.add_to(report)
        return report

    def _read_items(self) -> list[Any]:
        """Return `model` as a list, with each profile, config or hub id read into `ModelSpecs`."""
        is_single = isinstance(self.model, torch.nn.Module | str | os.PathLike)
        is_list = isinstance(self.model, Iterable) and not is_single
        given = list(without_pipelines(self.model if is_list else [self.model]))
        if self.settings and not any(isinstance(item, str | os.PathLike) for item in given):
            setting = next(iter(self.settings))
            raise TypeError(f"{setting} applies only to a profile, config or hub id")
        items = []
        for item in given:
            if isinstance(item, str | os.PathLike):
                item = read_model(item, **self.settings)
            if isinstance(item, ModelSpecs):
                _report_unsupported(item)
            items.append(item)
        return items

    def _limits(self, items: list[Any]) -> Limits:
        own_limits = [item.limits if isinstance(item, ModelSpecs) else Limits() for item in items]
        return replace(widest(own_limits or [Limits()]), **self.sizes)

    def _collect_roster(self, items: list[Any]) -> Roster:
        """Return the layers and blocks among `items`. `_collect_units` refuses a bad item."""
        roster, runtime = Roster(), self._runtime_for_specs()
        for item in items:
            if isinstance(item, ModelSpecs):
                for layers in item.layers:
                    roster.add(layers.spec, runtime, self.backend, layers.count)
                for blocks in item.blocks:
                    roster.add(blocks.spec, runtime, self.backend, blocks.count)
            elif isinstance(item, BlockSpec):
                for layer in item.layers:
                    roster.add(layer, runtime, self.backend)
                roster.add(item, runtime, self.backend)
            elif isinstance(item, Spec):
                roster.add(item, runtime, self.backend)
            elif isinstance(item, torch.nn.Module):
                roster.add_module(item, meta=runtime)
        return roster

    def _collect_units(self, items: list[Any], limits: Limits) -> WarmupRegistry:
        units = WarmupRegistry()
        for item in items:
            if isinstance(item, ModelSpecs):
                for group in item.layers:
                    self._add_spec(units, group.spec, limits, group.count)
                for blocks in item.blocks:
                    self._add_fused_kernels(units, blocks.spec, limits, blocks.count)
            elif isinstance(item, BlockSpec):
                for layer in item.layers:
                    self._add_spec(units, layer, limits)
                self._add_fused_kernels(units, item, limits)
            elif isinstance(item, Spec):
                self._add_spec(units, item, limits)
            elif isinstance(item, torch.nn.Module):
                self._add_module(units, item, limits)
            elif isinstance(item, Kernel | Binary):
                units.add(kernel_unit(item, self._runtime_for_specs()))
            elif hasattr(item, "key") and hasattr(item, "compile"):
                units.add(item)
            else:
                kind = type(item).__name__
                raise TypeError(f"cannot warm up {kind}: give a module, specs or a MODEL")
        if self.registry is not None:
            units.update(self.registry)
        return units

    def _add_spec(self, units: WarmupRegistry, spec: Spec, limits: Limits, count: int = 1) -> None:
        selection = select_on(spec, self._runtime_for_specs(), self.backend)
        warn_if_slow(selection, on_gpu=True)
        units.add(selection.warmup_unit(limits), count)

    def _add_fused_kernels(
        self, units: WarmupRegistry, spec: BlockSpec, limits: Limits, count: int = 1
    ) -> None:
        """A block that its back end refuses has none: it calls its layers one by one."""
        unit = select_block(spec, self._runtime_for_specs(), self.backend).warmup_unit(limits)
        if unit is not None:
            units.add(unit, count)

    def _add_module(self, units: WarmupRegistry, module: torch.nn.Module, limits: Limits) -> None:
        if self.backend != backends.AUTO:
            raise ValueError("backend applies to specs; a layer takes its own when it is made")
        has_meta = any(buffer.is_meta for buffer in module.buffers()) or has_meta_kernels(module)
        if self.target is not None and not has_meta:
            raise ValueError(
                "target applies to specs and meta layers; others warm for their device"
            )
        cancel_head_start(module)
        for unit in units_for_execution_device(module, limits):
            units.add(unit)
        units.collect(module, limits, self._runtime_for_specs() if has_meta else None)

    def _runtime_for_specs(self) -> Runtime:
        """Return the runtime for all that has no device: specs, kernels and meta layers."""
        here = self.callers_runtime
        if self.target is None:
            return here or runtime_to_build_for(DEFAULT_TARGET)
        wanted = runtime_to_build_for(self.target)
        # Binaries that suit the GPU at hand are loaded on it too.
        if here is not None and here.on_gpu and _binaries_suit(wanted.target, here.target):
            return here
        return wanted


def _binaries_suit(built_for: Target, gpu: Target) -> bool:
    if built_for.arch != gpu.arch:
        return False
    if not built_for.names_a_card or built_for.sm_count == gpu.sm_count:
        return True
    return not any(each.depends_on_sm_count(built_for) for each in backends.registered().values())


def _report_unsupported(model: ModelSpecs) -> None:
    reasons = "; ".join(dict.fromkeys(model.unsupported.values()))
    if not model.layers:
        why = "the setting ignore names all of its layers" if model.ignored else reasons
        raise ValueError(f"{model.name} has nothing to warm up: {why}")
    if reasons:
        message = f"not warmed in {model.name}: {', '.join(model.unsupported)} ({reasons})"
        # Counted from here: `_read_items`, `carry_out`, `warm_up` and its caller.
        give_warning(message, UnsupportedWarning, stacklevel=5)
