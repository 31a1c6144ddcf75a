"""Write tensors to safetensors files as they arrive, holding one shard in memory."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from glowplug.checkpoints.divisors import narrow_divisors

# A safetensors file starts with the length of its header.
_LENGTH_BYTES = 8


class WeightFiles:
    """The names of a checkpoint's weight files. A `variant` is a word that they all contain."""

    def __init__(self, variant: str | None = None) -> None:
        if variant is not None and not re.fullmatch(r"[\w.-]+", variant):
            raise ValueError(f"variant must be a word that fits a file's name, got {variant!r:.60}")
        infix = "" if variant is None else f".{variant}"
        self._stem = f"model{infix}"
        self.single = f"{self._stem}.safetensors"
        self.index = f"model.safetensors.index{infix}.json"

    def shard(self, number: int, count: int) -> str:
        return f"{self._stem}-{number:05d}-of-{count:05d}.safetensors"

    def __contains__(self, name: str) -> bool:
        """Whether a save replaces the file. Qwen's shards have the ending twice."""
        shard = rf"{re.escape(self._stem)}(\.safetensors)?-\d+-of-\d+\.safetensors"
        pattern = "|".join([shard, re.escape(self.single), re.escape(self.index)])
        return re.fullmatch(pattern, name, re.IGNORECASE) is not None


class ShardWriter:
    """Fills a folder with shards. They get the names that loaders look for only in `finish`."""

    def __init__(self, folder: Path, max_shard_bytes: int, files: WeightFiles) -> None:
        self._folder = folder
        self._max_shard_bytes = max_shard_bytes
        self._files = files
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._pending_storages: set[int] = set()
        self._shard_of_name: dict[str, int] = {}
        self._num_shards = 0
        self._total_bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add tensors that stay in one shard, even if they are larger than the limit."""
        num_bytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + num_bytes > self._max_shard_bytes:
            self._write_pending()
        for name, tensor in tensors.items():
            if name in self._shard_of_name:
                raise ValueError(f"two tensors would be saved as {name}")
            self._shard_of_name[name] = self._num_shards
            self._pending[name] = self._own_host_tensor(tensor)
        self._pending_bytes += num_bytes

    def finish(self) -> None:
        """Write the last shard, name all of them, and write the index if there are several."""
        self._write_pending()
        count = self._num_shards
        if count == 1:
            self._draft(0).rename(self._folder / self._files.single)
            return
        names = [self._files.shard(shard + 1, count) for shard in range(count)]
        for shard, name in enumerate(names):
            self._draft(shard).rename(self._folder / name)
        index = {
            "metadata": {"total_size": self._total_bytes},
            "weight_map": {name: names[shard] for name, shard in self._shard_of_name.items()},
        }
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        (self._folder / self._files.index).write_text(text, encoding="utf-8")

    def _own_host_tensor(self, tensor: Tensor) -> Tensor:
        """safetensors refuses shared memory, and a view would keep all of its base in memory."""
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        if storage.nbytes() != tensor.nbytes or storage.data_ptr() in self._pending_storages:
            return tensor.clone()
        self._pending_storages.add(storage.data_ptr())
        return tensor

    def _draft(self, shard: int) -> Path:
        return self._folder / f"shard-{shard}.partial"

    def _write_pending(self) -> None:
        path = self._draft(self._num_shards)
        # safetensors may make the file private to its owner, whatever the umask says.
        path.touch()
        mode = path.stat().st_mode
        tensors, metadata = narrow_divisors(self._pending)
        try:
            save_file(tensors, path, metadata={"format": "pt"} | metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write the weights: {error}") from error
        path.chmod(mode)
        if metadata:
            _sort_metadata(path)
        self._total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        self._num_shards += 1
        self._pending = {}
        self._pending_bytes = 0
        self._pending_storages.clear()


def _sort_metadata(path: Path) -> None:
    """safetensors writes metadata in a random order, and equal models should give equal files."""
    with path.open("r+b") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_bytes))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= header_bytes
        file.seek(_LENGTH_BYTES)
        file.write(text.ljust(header_bytes))
