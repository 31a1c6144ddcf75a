"""The part of `glowplug explain` on blocks, on one decode step and on memory."""

from dataclasses import asdict
from typing import Any

from glowplug.backends.choices import ChoicesBySubject
from glowplug.cli.output import print_line, print_table
from glowplug.jit.runtime import Runtime
from glowplug.models import ModelSpecs
from glowplug.models.launches import BlockLaunches, count_launches
from glowplug.models.memory import memory_needed, step_bytes
from glowplug.ops.limits import Limits
from glowplug.selection import BackendChoice

_UNITS = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


class StepExplanation:
    """What one rank launches, reads and holds, for a decode step with `context` tokens."""

    def __init__(
        self,
        model: ModelSpecs,
        runtime: Runtime,
        backend: BackendChoice,
        limits: Limits,
        context: int,
        choices: ChoicesBySubject,
    ) -> None:
        self._model = model
        self._limits = limits
        self._context = context
        self._launches = count_launches(model, runtime.target, backend, context, choices)
        self._bytes = step_bytes(model, context)
        self._memory = memory_needed(model, limits, runtime, backend)

    def to_dict(self) -> dict[str, Any]:
        unfused = self._model.unfused
        return {
            "blocks": [_block_dict(block) for block in self._launches.blocks],
            "unfused": [{"count": count, "reason": reason} for reason, count in unfused.items()],
            "step": {
                "context": self._context,
                "launches_at_least": self._launches.at_least,
                "launches_not_counted": self._launches.not_counted,
                "bytes": {**asdict(self._bytes), "total": self._bytes.total},
            },
            "limits": asdict(self._limits),
            "memory": {**asdict(self._memory), "without_kv": self._memory.without_kv},
        }

    def print(self) -> None:
        rows = [_block_row(block) for block in self._launches.blocks]
        for reason, count in self._model.unfused.items():
            rows.append(["block", count, "no", "", reason])
        if rows:
            print()
            print_table(("block", "count", "fused", "launches", "details"), rows)

        print()
        print_line(f"A decode step at batch 1, with a context of {self._context} tokens, per rank:")
        print_line(f"  launches: at least {self._launches.at_least}")
        print_line(f"  not counted: {'; '.join(self._launches.not_counted)}")
        read = self._bytes
        print_line(
            f"  reads {_size(read.total)}: weights {_size(read.weights)}, head {_size(read.head)}, "
            f"KV cache {_size(read.kv_cache)}"
        )
        print()
        print_table(("memory per rank", "size"), self._memory_rows())
        print_line("Not counted: the activations between layers, the logits and CUDA's own memory.")

    def _memory_rows(self) -> list[tuple[str, str]]:
        memory, limits = self._memory, self._limits
        is_shared = memory.head > 0 and memory.embedding == 0
        length = f"of {limits.max_seq_len} tokens"
        rows = [
            ("weights", _size(memory.weights)),
            ("head", _size(memory.head)),
            ("embedding", "shared with the head" if is_shared else _size(memory.embedding)),
            (f"scratch, for {limits.tokens} tokens", _size(memory.scratch)),
            ("all but the KV cache", _size(memory.without_kv)),
            ("KV cache, per token", _size(memory.kv_per_token)),
            (f"KV cache, one sequence {length}", _size(memory.kv_per_sequence)),
            (f"KV cache, {limits.max_seqs} sequences {length}", _size(memory.kv_at_limits)),
        ]
        if memory.state_per_sequence > 0:
            rows.append(("  of which recurrent states, each", _size(memory.state_per_sequence)))
        if memory.kv_per_sequence_sliding < memory.kv_per_sequence:
            freed = "with pages freed behind windows"
            rows.append((f"{freed}, one sequence", _size(memory.kv_per_sequence_sliding)))
            rows.append((f"{freed}, {limits.max_seqs}", _size(memory.kv_at_limits_sliding)))
        return rows


def _block_dict(block: BlockLaunches) -> dict[str, Any]:
    spec = block.group.spec
    return {
        "name": str(spec),
        "count": block.group.count,
        "features": asdict(spec.features),
        "fused": block.refusal is None,
        "reason": block.refusal,
        "notes": block.notes,
        "launches": None if block.kernels is None else len(block.kernels),
        "kernels": block.kernels or (),
        "launches_not_counted": block.not_counted,
        "collectives": block.collectives,
    }


def _block_row(block: BlockLaunches) -> list[object]:
    name, count = str(block.group.spec), block.group.count
    if block.refusal is not None:
        return [name, count, "no", "", block.refusal]
    details = [*block.notes, *(f"not counted: {part}" for part in block.not_counted)]
    if block.collectives:
        details.insert(0, f"collectives: {block.collectives}")
    if block.kernels is None:
        return [name, count, "yes", "unknown", details]
    launches = f"at least {len(block.kernels)}" if block.not_counted else len(block.kernels)
    return [name, count, "yes", launches, [", ".join(block.kernels), *details]]


def _size(num_bytes: int) -> str:
    for unit, unit_bytes in _UNITS:
        if num_bytes >= unit_bytes:
            return f"{num_bytes / unit_bytes:.2f} {unit}"
    return f"{num_bytes} B"
