"""One block of a decoder, to which its family adds layers while a config is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from glowplug.models.config_values import ConfigValues
from glowplug.models.export_names import ExportNames
from glowplug.models.shapes import NOT_A_BLOCK, Part, Shape
from glowplug.ops.block import BlockFeatures


@dataclass(frozen=True)
class BlockLayer:
    """A layer that has no format yet.

    Attributes:
        modules: The checkpoint's names for the modules that hold its weights.
        quantized_only_if_named: Exporters leave it unquantized, and may not say so. It therefore
            counts as quantized only if the quantization config has its exact name.
        separate_gate_and_up: It has experts whose gate and up are quantized apart.
    """

    shape: Shape
    modules: Sequence[str] = ()
    quantized_only_if_named: bool = False
    separate_gate_and_up: bool = False


@dataclass
class Block:
    """A block's config, and the layers that have been found in it so far.

    Attributes:
        index: Its position in the decoder.
        prefix: The checkpoint's name for it, such as `model.layers.3`.
        unsupported: For each of its parts that is left out, the reason.
        features: What it computes between its layers, or why that is not known.
        shared_attention: The earlier block's layer that it attends with, if it has no keys itself.
    """

    config: ConfigValues
    index: int
    prefix: str
    export_names: ExportNames
    layers: list[BlockLayer] = field(default_factory=list)
    unsupported: dict[str, str] = field(default_factory=dict)
    features: BlockFeatures | str = NOT_A_BLOCK
    shared_attention: Shape | None = None

    @property
    def hidden_size(self) -> int:
        return self.config.size("hidden_size")

    def is_last_of_every(self, period: int) -> bool:
        """Whether this is the last block of a group, if blocks come in groups of `period`."""
        return (self.index + 1) % period == 0

    def add_linear(
        self,
        path: str,
        *,
        n: int,
        k: int,
        name: str | None = None,
        shard: str | None = None,
        kv_heads: int | None = None,
        fuse: str | None = None,
        keep: bool = False,
        parts: tuple[Part, ...] = (),
    ) -> None:
        """Add a GEMM. `path` is the module's name within the block; `Shape` explains the rest."""
        if name is None:
            name = path.removeprefix("self_attn.").removeprefix("mlp.").removeprefix("mixer.")
        shape = Shape(
            name=name,
            op="gemm",
            fields={"n": n, "k": k},
            shard=shard,
            kv_heads=kv_heads,
            fuse=fuse,
            keep=keep,
            parts=parts,
        )
        self.layers.append(BlockLayer(shape, modules=[f"{self.prefix}.{path}"]))

    def add_router(self, path: str, *, n: int, name: str = "router") -> None:
        """Add a small GEMM that chooses or weights other layers. It stays unquantized."""
        shape = Shape(name, "gemm", {"n": n, "k": self.hidden_size}, keep=True)
        modules = [f"{self.prefix}.{path}"]
        self.layers.append(BlockLayer(shape, modules, quantized_only_if_named=True))
