"""Capture a model's decode step as CUDA graphs, one for each batch size."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from glowplug._util.graph_capture import CudaRecorder
from glowplug._util.integers import ceil_div
from glowplug.hf.cache_memory import CacheMemory
from glowplug.hf.step import DevicePageTables, GraphInputs, Step
from glowplug.hf.watches import ModulesAndConfigWatch
from glowplug.jit.dependent import dependent_launches
from glowplug.layers.base import Layer

# Runs one decode step eagerly: from token ids or embeddings, positions and a step to its output.
DecodeFunction = Callable[[Tensor, Tensor, Step], Any]
# A module's `_parameters` or `_buffers`, a name in it, and that tensor's address at capture.
_Address = tuple[Mapping[str, Tensor | None], str, int]


@dataclass(frozen=True)
class DecodeGraph:
    """One captured step. Each replay reads `inputs`, and overwrites the two outputs.

    Attributes:
        output: The logits, or for a graph without the head, the last hidden states.
        tokens: int64 `[batch_size, 1]`: the greedy choice. A graph without the head leaves it be.
    """

    inputs: GraphInputs
    replay: Callable[[], None]
    output: Tensor
    tokens: Tensor


class DecodeGraphs:
    """The graphs of a decode step for all `batch_sizes`, which are captured on construction.

    Args:
        root: The module whose `forward` they stand in for.
        decode: Runs that `forward`.
        memory: The KV pages and recurrent states.
        position_axes: The number of axes of the position ids, or None for plain ones.
        embedding: A weight `[vocabulary, width]`, if the graphs take rows like its, and not ids.
        unused: The modules under `root` that a step never calls.
        with_head: Whether `root` is a language model that gives logits, and not a bare decoder.
        dependent_launch: Whether kernels that can start before the one ahead has ended do so.

    Attributes:
        output_type: The class of what `decode` returns.
        output_name: The field of that class which `DecodeGraph.output` is.
    """

    def __init__(
        self,
        root: nn.Module,
        decode: DecodeFunction,
        memory: CacheMemory,
        *,
        position_axes: int | None,
        embedding: Tensor | None,
        unused: Collection[nn.Module],
        batch_sizes: Sequence[int],
        max_seq_len: int,
        with_head: bool,
        dependent_launch: bool,
    ) -> None:
        self._with_head = with_head
        self.output_name = "logits" if with_head else "last_hidden_state"
        self.output_type: Any = None
        # For each number of rows, the smallest graph that holds them.
        self._graphs: dict[int, DecodeGraph] = {}
        recorder = CudaRecorder(memory.device)
        # A capture may happen within any step, whose modes must not find their way into the graphs.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(memory.device.type, enabled=False),
            dependent_launches(dependent_launch),
        ):
            table_width = ceil_div(max_seq_len, memory.page_size)
            page_tables = DevicePageTables(memory, max(batch_sizes), table_width)
            # The largest goes first, so that the others fit in its memory.
            for batch_size in sorted(batch_sizes, reverse=True):
                inputs = GraphInputs(batch_size, memory, page_tables, position_axes, embedding)
                graph = self._capture(recorder, decode, inputs)
                self._graphs.update(dict.fromkeys(range(1, batch_size + 1), graph))

        self._storage_ids = memory.storage_ids()
        # A hook keeps the graphs from being used, but they are still right once it is removed.
        self._watch = ModulesAndConfigWatch(root, hooks=False, skipped=unused)
        modules = [module for module in root.modules() if module not in unused]
        layers = [module for module in modules if isinstance(module, Layer)]
        others = [module for module in modules if not isinstance(module, Layer)]
        self._layer_addresses = _addresses_in(layer._buffers for layer in layers)
        self._layer_addresses += _addresses_in(layer._parameters for layer in layers)
        self._buffer_addresses = _addresses_in(module._buffers for module in others)
        # The watch sees a parameter being replaced, but not one being given other data.
        self._parameters = [p for module in others for p in module.parameters(recurse=False)]
        self._parameter_addresses = list(map(Tensor.data_ptr, self._parameters))

    def _capture(
        self, recorder: CudaRecorder, decode: DecodeFunction, inputs: GraphInputs
    ) -> DecodeGraph:
        """Capture a step on a batch that is all padding, and so leaves the KV cache alone."""
        tokens = inputs.tokens.new_zeros(len(inputs.tokens), 1, dtype=torch.long)

        def run() -> Tensor:
            model_output = decode(inputs.tokens, inputs.position_ids, inputs.step)
            self.output_type = type(model_output)
            output: Tensor = model_output[self.output_name]
            if self._with_head:
                torch.argmax(output, dim=-1, out=tokens)
            return output

        replay, output = recorder(run)
        return DecodeGraph(inputs=inputs, replay=replay, output=output, tokens=tokens)

    def for_rows(self, num_rows: int) -> DecodeGraph:
        """Return the smallest graph that holds a batch."""
        return self._graphs[num_rows]

    def is_stale(self, memory: CacheMemory) -> bool:
        """Whether a pool, or a tensor of one of transformers' modules, have moved."""
        if memory.storage_ids() != self._storage_ids or _any_moved(self._buffer_addresses):
            return True
        return list(map(Tensor.data_ptr, self._parameters)) != self._parameter_addresses

    def modules_have_changed(self) -> bool:
        """Whether a module or the config has changed, or a tensor of a Glowplug layer has moved.

        This need not be checked at every step, only when the `GraphScope` or `Layer.rebind_count`
        has changed.
        """
        return self._watch.changed() or _any_moved(self._layer_addresses)

    def wrap(self, output: Tensor) -> Any:
        """Return a `ModelOutput` that holds only `output`."""
        # Its constructor takes longer than the rest of a step's Python. Unset fields are None.
        model_output = self.output_type.__new__(self.output_type)
        model_output[self.output_name] = output
        return model_output


def _addresses_in(tables: Iterable[Mapping[str, Tensor | None]]) -> list[_Address]:
    addresses = []
    for table in tables:
        for name, tensor in table.items():
            if tensor is not None:
                addresses.append((table, name, tensor.data_ptr()))
    return addresses


def _any_moved(addresses: list[_Address]) -> bool:
    for table, name, address in addresses:
        tensor = table.get(name)
        if tensor is None or tensor.data_ptr() != address:
            return True
    return False
