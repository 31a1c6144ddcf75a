"""The layer storage contract: all that `WeightManager` knows about a layer.

A reload has three steps. Each step finishes for all layers before the next begins, so a source
that any layer refuses leaves the whole model unchanged.

1. Describe: `LayerStorage.describe_weights` lists the checkpoint names that belong to a layer.
2. Stage: `LayerStorage.stage_weights` validates the tensors of those names. It changes nothing.
3. Commit: `StagedUpdate.commit` writes them into the storage that CUDA graphs point to.

A streamed update stages and commits each layer as soon as its `Checklist` is complete.

`LayerStorage.export_weights` goes the other way. `StatefulLayer` and `WeightedLayer` implement the
contract, so a layer that derives from either can be reloaded with no code of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from glowplug.parallel.shards import Shard

if TYPE_CHECKING:
    from glowplug.checkpoints.schemes import Quantization, Scheme

# Each layer's state dict holds the version of its format under this key.
VERSION_KEY = "glowplug_version"
STATE_VERSION = 1
# That of a layer whose results ranks add up holds its rank and their number under this one.
RANK_KEY = "glowplug_rank"

# For each name of a fused layer, such as `qkv_proj`, the checkpoint's names for its parts.
FusedNames = Mapping[str, Sequence[str]]

# Largest magnitudes, on the host.
Peaks = NDArray[np.float64]

# Other experts of transformers' have the attribute `is_transposed`.
_TRANSPOSED_CLASSES = ("Llama4TextExperts",)


class StackLayout(NamedTuple):
    """How a module holds its experts.

    Attributes:
        is_transposed: As `[E, K, N]`, and not as `[E, N, K]`.
        is_interleaved: The outputs of gate and up alternate. Otherwise the gate's come first.
    """

    is_transposed: bool = False
    is_interleaved: bool = False

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        is_known = any(each.__name__ in _TRANSPOSED_CLASSES for each in type(module).__mro__)
        return cls(
            is_transposed=bool(getattr(module, "is_transposed", is_known)),
            is_interleaved=not getattr(module, "is_concatenated", True),
        )


class Part(NamedTuple):
    """A layer's own label for what one checkpoint name holds, such as the gate of expert 3."""

    name: str
    expert: int | None = None


WHOLE_LAYER = Part("")
# Tensors under the names of the layer's own `state_dict()`.
STATE_DICT = Part("state dict")


class Checklist:
    """Follows the arrival of one layer's tensors in a stream. Each call takes constant time.

    As it stands it is never complete, so the layer is staged when the stream has ended.
    """

    @property
    def is_complete(self) -> bool:
        """Whether the tensors that the layer `needs` have all arrived."""
        return False

    def add(self, part: Part, suffix: str, dtype: torch.dtype) -> None:
        """Note that a tensor has arrived."""

    def needs(self, part: Part, suffix: str) -> bool:
        """Whether a tensor that has arrived is one of those that make the layer complete.

        The others, and any that come afterwards, are validated when the stream has ended.
        """
        return True

    def takes_later(self, suffix: str) -> bool:
        """Whether such a tensor, though not needed, is then written too."""
        return False

    def skips(self, part: Part) -> bool:
        """Whether the part's tensors are of no use to the layer, as another rank's experts are."""
        return False


@dataclass(frozen=True)
class StorageDescription:
    """The checkpoint names that belong to a layer. All are full dotted names.

    A layer may claim names outside its own path, as `qkv_proj` claims its sibling `q_proj`. It
    gets those only if nothing else in the model has them.

    Attributes:
        tensors: Names of single tensors, such as `attn.sinks`.
        modules: Names that are followed by `.weight`, `.weight_scale`, `.bias` and the like.
        expert_groups: Names that are followed by `.<projection>` for stacked experts, or by
            `.<expert>.<projection>` for one. Each maps the projections' names to names of parts.
        state_dicts: Names under which the layer takes its own state dict, as `STATE_DICT`.
        optional_buffers: Those of the layer's buffers that even a full reload may leave out, such
            as calibrated scales. A failed reload always restores them, so they must be small.
        make_checklist: Returns a new `Checklist` for the layer.
    """

    tensors: Mapping[str, Part] = field(default_factory=dict)
    modules: Mapping[str, Part] = field(default_factory=dict)
    expert_groups: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    state_dicts: Sequence[str] = ()
    optional_buffers: Sequence[str] = ()
    make_checklist: Callable[[], Checklist] = Checklist


@dataclass(frozen=True)
class CheckpointModule:
    """The tensors that a source has for one `Part`.

    Attributes:
        prefix: What their names start with in the source, such as `layers.0.mlp.up_proj`.
        tensors: By the rest of the name, such as `.weight_scale`. A single tensor is under "",
            and those of a state dict are under their keys.
        quantization: The source's quantization config, if it has one.
        presumed: If it has none, `LoadOptions.presumed`.
    """

    prefix: str
    tensors: dict[str, Tensor]
    quantization: "Quantization | None"
    presumed: "Scheme | None" = None

    @property
    def tensor(self) -> Tensor:
        """The tensor of a name from `StorageDescription.tensors`."""
        return self.tensors[""]

    def name(self, suffix: str) -> str:
        """Return the source's name for one of the tensors."""
        return self.prefix + suffix if self.prefix else suffix.removeprefix(".")


@dataclass(frozen=True)
class LoadOptions:
    """What holds for all layers of one reload.

    Attributes:
        shard: Which part of a larger tensor this rank takes.
        partial: The source may hold only some of the weights.
        device: Where layers on the meta device get their storage. With None they get none.
        fused: The names of fused layers and of their parts.
        shares_peaks: The ranks that hold the other shards stage the same layers at the same time,
            and the caller answers `StagedUpdate.own_peaks`.
        presumed: The scheme of the last int4 checkpoint that the model has read. For a source with
            no config, it settles what the tensors leave open, such as GPTQ's version.
        needs_whole: A layer that knows how ranks split it takes only the whole weight, or its own
            rank's state dict. Otherwise it takes any weight of which a share fits.
    """

    shard: Shard
    partial: bool
    device: torch.device | None
    fused: FusedNames
    shares_peaks: bool = False
    needs_whole: bool = False
    presumed: "Scheme | None" = None


class StagedUpdate(ABC):
    """New values for one layer or tensor, which are validated but not written yet.

    A subclass validates in its constructor, and notes there what it finds.

    Attributes:
        device: Where the values will be stored.
        allocates: The layer is on the meta device, and the commit gives it its first storage.
        mismatch: Why the existing storage cannot hold the values. The commit would replace it.
        missing: Names that a full reload needs and the source lacks.
        unused: Names that the source has and the layer does not need.
        kept_scales: The last words of names, such as `k_scale`, of scales that keep their old
            values. If the source has such a name that no layer claims, it is taken for a typo.
        own_peaks: Largest magnitudes within this rank's share, if scales depend on those of the
            whole. The update is then complete only after `take_peaks`.
    """

    def __init__(self, storage_device: torch.device, options: LoadOptions) -> None:
        self.device = storage_device
        self.allocates = False
        if storage_device.type == "meta" and options.device is not None:
            self.device = options.device
            self.allocates = True
        self.mismatch: str | None = None
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.kept_scales: tuple[str, ...] = ()
        self.own_peaks: Peaks | None = None

    def take_peaks(self, peaks: Peaks) -> None:
        """Finish staging, given the largest of all ranks' `own_peaks`, element by element."""
        raise NotImplementedError

    @property
    def needs_new_storage(self) -> bool:
        return self.allocates or self.mismatch is not None

    @abstractmethod
    def commit(self) -> None:
        """Write the values. Unless `needs_new_storage`, every buffer must keep its address."""


class LayerStorage:
    """A torch module whose packed tensors can be reloaded. Derive from this and `nn.Module`.

    This is no `ABC`, whose metaclass would slow down every `isinstance` test on a layer.

    Attributes:
        packed_names: The buffers that the layer loads itself. Any other parameter or buffer of it
            is reloaded as a plain tensor.
        reload_error: Set after a reload that failed midway. Until it is None again, the layer must
            raise `ReloadError` with this message when it is called or exported.
        takes_unread_tensors: `stage_weights` may get `UnreadTensor`s, and reads its share of them.
    """

    packed_names: tuple[str, ...] = ()
    reload_error: str | None = None
    takes_unread_tensors = False

    def describe_weights(self, path: str, fused: FusedNames) -> StorageDescription:
        """Return the checkpoint names that belong to the layer, if it is at `path` in a model."""
        raise NotImplementedError

    def stage_weights(
        self, path: str, modules: Mapping[Part, CheckpointModule], options: LoadOptions
    ) -> StagedUpdate:
        """Validate what a source has for the layer, which may be nothing. Change nothing.

        Some sources are too large to keep in memory. A layer is then staged twice, and only the
        second update is committed. The first time, each matrix that is not a scale may be a
        stand-in: see `Source.read`.

        Raises:
            ValueError, TypeError: The tensors do not fit. The message names the tensor.
        """
        raise NotImplementedError

    def export_weights(self) -> dict[str, Tensor]:
        """Return the layer's tensors by state dict key, free of any back end's layout.

        They may share memory with the layer's buffers.
        """
        raise NotImplementedError

    def back_up_weights(self) -> Callable[[], None]:
        """Copy the packed tensors to the host, and return a function that undoes any commit."""
        raise NotImplementedError


def join_names(*names: str | int | None) -> str:
    """Join names with dots. Empty ones, such as the path of the root module, are left out."""
    return ".".join(str(name) for name in names if name not in ("", None))


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def leaf_of(path: str) -> str:
    return path.rpartition(".")[2]
