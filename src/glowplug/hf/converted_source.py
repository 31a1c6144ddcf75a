"""Run transformers' weight converters, which split, join or reorder tensors, as they are read."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from glowplug.checkpoints.exporting import int4_tensors_by_row
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.schemes import Quantization
from glowplug.checkpoints.share_source import ShareSource
from glowplug.checkpoints.sources import Source
from glowplug.checkpoints.suffixes import VALUES, WEIGHT_G_IDX
from glowplug.layers.storage import CheckpointModule
from glowplug.weights.dequantizing import dequantized, read_quantized

_DENSE_SUFFIXES = ("", ".weight")
# transformers' operations that move whole rows if their `dim` is 0. Not every release has all.
_ROW_OPERATIONS = ("Chunk", "Concatenate", "Interleave", "PermuteForRope", "Split")
# Those that only take views, and then make them contiguous.
_VIEW_OPERATIONS = ("Chunk", "Split", "Transpose")
# This would be wrong for the converted weight, and the values have the shape anyway.
_SHAPE_SUFFIX = ".weight_shape"


class Conversion(NamedTuple):
    """The part that one tensor of a checkpoint has in a conversion.

    Attributes:
        converter: transformers' `WeightConverter`.
        pattern: The one of its source patterns that the tensor's dense weight matches.
        target: The model's name for the first tensor that the converter makes.
        suffix: Tells the tensors of one quantized weight apart, as `.weight` from `.weight_scale`.
    """

    converter: Any
    pattern: str
    target: str
    suffix: str


class ModelRecipe(NamedTuple):
    """What it takes to build a model again without weights. Converters look up shapes in it."""

    model_class: Any
    config: Any

    @classmethod
    def of(cls, model: Any) -> Self:
        config = copy.deepcopy(model.config)
        config._attn_implementation = "eager"
        config._experts_implementation = "eager"
        return cls(type(model), config)

    def build(self) -> Any:
        with torch.device("meta"):
            return self.model_class(copy.deepcopy(self.config))


@dataclass
class _Input:
    """One weight that a converter takes. `names` has its tensors' stored names, by suffix."""

    pattern: str
    names: dict[str, str] = field(default_factory=dict)

    @property
    def is_dense(self) -> bool:
        return all(suffix in _DENSE_SUFFIXES for suffix in self.names)


@dataclass(eq=False)
class _Job:
    """One run of a converter.

    Attributes:
        converter: transformers' `WeightConverter`.
        target: The model's name for the first weight that it makes.
        inputs: By their names without suffixes.
        kept_suffixes: The tensors of each weight that it makes, if those stay quantized.
    """

    converter: Any
    target: str
    inputs: dict[str, _Input] = field(default_factory=dict)
    kept_suffixes: tuple[str, ...] = ()

    @property
    def only_takes_views(self) -> bool:
        return all(type(each).__name__ in _VIEW_OPERATIONS for each in self.converter.operations)

    @property
    def weight_names(self) -> list[str]:
        patterns = self.converter.target_patterns
        return [self.target.replace(patterns[0], pattern) for pattern in patterns]

    @property
    def tensor_names(self) -> list[str]:
        if not self.kept_suffixes:
            return self.weight_names
        modules = [name.removesuffix(".weight") for name in self.weight_names]
        return [module + suffix for module in modules for suffix in self.kept_suffixes]


class _KeepingViews(TorchFunctionMode):
    """Skips `contiguous`, which would read all of a tensor of which a rank needs only its share."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **(kwargs or {}))


class ConvertedSource:
    """A source in which some tensors are replaced by what transformers would make of them.

    A quantized weight stays so if the converter only moves its rows, and its scales can follow
    them. Otherwise it is dequantized first.

    Args:
        source: The checkpoint.
        conversions: By stored name, in transformers' order.
        aliases: For some of the model's names, the stored name whose tensor it is.
        recipe: Builds the dense model.

    Attributes:
        dequantized_names: The model's weights that the checkpoint has quantized, and this dense.
    """

    in_memory = False

    def __init__(
        self,
        source: Source,
        conversions: Mapping[str, Conversion],
        aliases: Mapping[str, str],
        recipe: ModelRecipe,
    ) -> None:
        self.config = source.config
        self.dequantized_names: list[str] = []
        self._source = source
        self._aliases = aliases
        self._recipe = recipe
        # What the latest job has made. Its tensors are usually read one after the other.
        self._latest: dict[str, Tensor] = {}
        self._latest_has_stand_ins = False

        self._job_of_name: dict[str, _Job] = {}
        for job in _group_into_jobs(conversions):
            if not all(each.is_dense for each in job.inputs.values()):
                job.kept_suffixes = self._suffixes_that_follow_rows(job)
                if not job.kept_suffixes:
                    self.dequantized_names += job.weight_names
            self._job_of_name |= dict.fromkeys(job.tensor_names, job)

        replaced = {*conversions, *aliases.values()}
        unchanged = [name for name in source.names if name not in replaced]
        self.names: Sequence[str] = list(dict.fromkeys([*unchanged, *aliases, *self._job_of_name]))

    def read(self, names: Sequence[str], for_validation: bool = False) -> dict[str, Tensor]:
        plain = {n: self._aliases.get(n, n) for n in names if n not in self._job_of_name}
        stored = self._source.read(list(plain.values()), for_validation=for_validation)
        return {
            name: stored[plain[name]] if name in plain else self._converted(name, for_validation)
            for name in names
        }

    def _converted(self, name: str, for_validation: bool) -> Tensor:
        job = self._job_of_name[name]
        takes_stand_ins = for_validation and self._stays_unread(job)
        if name not in self._latest or takes_stand_ins != self._latest_has_stand_ins:
            self._latest, self._latest_has_stand_ins = {}, takes_stand_ins
            self._latest = self._run(job, for_validation=takes_stand_ins)
        return self._latest.pop(name)

    def _stays_unread(self, job: _Job) -> bool:
        """Whether the job's results are views of tensors that are still in their files."""
        is_dequantized = not job.kept_suffixes and not all(i.is_dense for i in job.inputs.values())
        return isinstance(self._source, ShareSource) and job.only_takes_views and not is_dequantized

    def _suffixes_that_follow_rows(self, job: _Job) -> tuple[str, ...]:
        """Return the suffixes of the job's quantized weights, or none if they cannot stay so."""
        for operation in job.converter.operations:
            if type(operation).__name__ not in _ROW_OPERATIONS or getattr(operation, "dim", 0) != 0:
                return ()
        modules = [self._read_module(each, for_validation=True) for each in job.inputs.values()]
        first = modules[0].tensors
        for module in modules:
            tensors = module.tensors
            if tensors.keys() != first.keys():
                return ()
            # All rows share an act-order.
            order = tensors.get(WEIGHT_G_IDX)
            if order is not None and not order.equal(first[WEIGHT_G_IDX]):
                return ()
            tensors = {suffix: t for suffix, t in tensors.items() if suffix != WEIGHT_G_IDX}
            # Values and block scales have a row for each row of the weight.
            row_counts = {
                t.shape[0] if t.ndim == 2 else -1 for t in tensors.values() if t.numel() > 1
            }
            scalars = [suffix for suffix, tensor in tensors.items() if tensor.numel() == 1]
            if len(row_counts) != 1 or -1 in row_counts:
                return ()
            if any(tensors[suffix].item() != first[suffix].item() for suffix in scalars):
                return ()
        return tuple(first)

    def _run(self, job: _Job, *, for_validation: bool) -> dict[str, Tensor]:
        modules = [
            self._read_module(each, for_validation=for_validation) for each in job.inputs.values()
        ]
        if not job.kept_suffixes:
            weights = []
            for each, module in zip(job.inputs.values(), modules, strict=True):
                (weight,) = (module if each.is_dense else dequantized(module)).tensors.values()
                weights.append(weight)
            return self._convert(job, weights)

        made: dict[str, Tensor] = {}
        for suffix in job.kept_suffixes:
            tensors = [module.tensors[suffix] for module in modules]
            if tensors[0].numel() == 1 or suffix == WEIGHT_G_IDX:
                by_weight = dict.fromkeys(job.weight_names, tensors[0])
            else:
                by_weight = self._convert(job, tensors)
            made |= {name.removesuffix(".weight") + suffix: t for name, t in by_weight.items()}
        return made

    def _convert(self, job: _Job, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(job.converter)
        for (name, each), tensor in zip(job.inputs.items(), tensors, strict=True):
            converter.add_tensor(job.target, name, each.pattern, tensor)
        model = self._dense_model
        try:
            with _KeepingViews() if self._stays_unread(job) else nullcontext():
                made = converter.convert(job.target, model=model, config=model.config)
            made = {name: t[0] if isinstance(t, list) else t for name, t in made.items()}
            return {name: made[name] for name in job.weight_names}
        # Its operations raise whatever torch does for tensors that do not fit together.
        except Exception as error:
            first_input = next(iter(job.inputs))
            raise ValueError(
                f"transformers cannot make {job.target} of {first_input}: {error!s:.300}"
            ) from error

    def _read_module(self, weight: _Input, *, for_validation: bool = False) -> CheckpointModule:
        names = {suffix: name for suffix, name in weight.names.items() if suffix != _SHAPE_SUFFIX}
        stored = self._source.read(list(names.values()), for_validation=for_validation)
        suffix, name = next(iter(weight.names.items()))
        tensors = {suffix: stored[name] for suffix, name in names.items()}
        module = CheckpointModule(name.removesuffix(suffix), tensors, self._quantization)
        if any(t.dtype == torch.int32 and t.ndim == 2 for s, t in tensors.items() if s in VALUES):
            # int4's exporters transpose some tensors, and pack others along the rows.
            return replace(module, tensors=int4_tensors_by_row(read_quantized(module)))
        return module

    @cached_property
    def _dense_model(self) -> Any:
        return self._recipe.build()

    @cached_property
    def _quantization(self) -> Quantization | None:
        return None if self.config is None else read_quantization(self.config)


def _group_into_jobs(conversions: Mapping[str, Conversion]) -> list[_Job]:
    jobs: dict[str, _Job] = {}
    for name, (converter, pattern, target, suffix) in conversions.items():
        job = jobs.setdefault(target, _Job(converter, target))
        weight = job.inputs.setdefault(name.removesuffix(suffix), _Input(pattern))
        weight.names[suffix] = name
    return list(jobs.values())
