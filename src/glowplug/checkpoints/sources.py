"""Where new weights come from: a mapping, safetensors files or a folder of them."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, dtype_name
from glowplug._util.files import find_file, read_mapping
from glowplug._util.garbage import postponing_full_collections
from glowplug._util.modules import is_dtensor
from glowplug._util.schema import convert
from glowplug.checkpoints.gathering import Gatherer
from glowplug.checkpoints.side_files import with_side_file
from glowplug.checkpoints.suffixes import GPT_OSS_VALUES, VALUES

if TYPE_CHECKING:
    from glowplug.checkpoints.safetensors_file import SafetensorsFile

# The dtypes that unquantized tensors of a source may have. They are cast on loading.
SOURCE_FLOATS = (*FLOAT_DTYPES.values(), torch.float64)
# The index of a model with a thousand experts in each of a hundred layers stays below this.
MAX_INDEX_BYTES = 256 * 2**20

_FILE_SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"

_PathLike = str | os.PathLike[str]

# Takes a source's name and tensor. Says whether loading may overwrite that tensor before it is
# read, because it shares memory with the model.
OverlapTest = Callable[[str, Tensor], bool]
# For each name of a source, its tensor's dtype and shape in words. None if only a read can tell.
Outline = Mapping[str, str | None]


def never_overwritten(name: str, tensor: Tensor) -> bool:
    """The `OverlapTest` for tensors that are known to be safe."""
    return False


class Source(Protocol):
    """Named tensors that are read a few at a time. A name may be read more than once.

    Attributes:
        names: The names of all its tensors.
        config: Its quantization config as parsed JSON, or None.
        in_memory: It holds all its tensors anyway, so keeping what was read costs no memory.
    """

    names: Sequence[str]
    config: Any
    in_memory: bool

    def read(self, names: Sequence[str], for_validation: bool = False) -> dict[str, Tensor]:
        """Return the tensors of some names.

        With `for_validation`, a matrix that is not a scale may be a stand-in of the same shape and
        dtype. A float one then holds its largest magnitude throughout, and any other holds zeros.
        """
        ...


def open_source(source: Any, is_overwritten: OverlapTest, gatherer: Gatherer) -> Source:
    """Wrap a path, a list of files, a mapping, or an iterable of `(name, tensor)` pairs."""
    if isinstance(source, FileSource):
        return source
    if is_path_source(source):
        return FileSource(source)
    if not hasattr(source, "keys") and isinstance(source, Iterable):
        source = _collect_pairs(source)
    if not (hasattr(source, "keys") and hasattr(source, "__getitem__")):
        raise TypeError(f"the source must be a mapping or a path, got {type(source).__name__}")
    return MappingSource(source, is_overwritten, gatherer)


def outline_of(source: Source) -> Outline:
    """Return what is known of a source's tensors before any is read."""
    if isinstance(source, FileSource | MappingSource):
        return source.outline()
    return dict.fromkeys(source.names)


def outline_of_tensor(tensor: Tensor) -> str:
    words = _in_words(tensor.dtype, tensor.shape)
    return f"a DTensor of {words}" if is_dtensor(tensor) else words


def _in_words(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{dtype_name(dtype)} {list(shape)}"


def is_path_source(source: Any) -> bool:
    """Whether a source is a path, or a list of paths."""
    if isinstance(source, str | os.PathLike):
        return True
    if not isinstance(source, list | tuple) or not source:
        return False
    return all(isinstance(each, str | os.PathLike) for each in source)


def check_float(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in SOURCE_FLOATS:
        raise TypeError(f"{name} must be of a float dtype, got {dtype_name(tensor.dtype)}")
    return tensor


def check_castable(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    """Check that a source's tensor may be stored as `dtype`. Only floats are cast."""
    if dtype in SOURCE_FLOATS:
        check_float(name, tensor)
    elif tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype_name(dtype)}, got {dtype_name(tensor.dtype)}")


def check_pair(pair: Any) -> tuple[str, Any]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError(f"the source must give (name, tensor) pairs, got {type(pair).__name__}")
    return pair[0], pair[1]


def check_source_tensor(name: str, tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be an ordinary dense tensor")
    return tensor


def _collect_pairs(pairs: Iterable[Any]) -> dict[str, Any]:
    """Gather pairs in a dict, since an iterator gives them only once."""
    tensors = {}
    for pair in pairs:
        name, tensor = check_pair(pair)
        if name in tensors:
            raise ValueError(f"the source gives {name} twice")
        # An iterator may give all its tensors in one buffer, or change a parameter once it has
        # given it, as one does that merges an adapter. Other objects are refused later.
        if not isinstance(pairs, Sequence) and isinstance(tensor, Tensor) and not tensor.is_meta:
            tensor = tensor.clone() if is_dtensor(tensor) else tensor.to("cpu", copy=True)
        tensors[name] = tensor
    return tensors


class MappingSource:
    """A caller's mapping. Unless it is a plain dict, it may make each tensor on request."""

    config = None

    def __init__(
        self, tensors: Mapping[str, Any], is_overwritten: OverlapTest, gatherer: Gatherer
    ) -> None:
        self.names: Sequence[str] = list(tensors.keys())
        self._is_plain_dict = type(tensors) in (dict, OrderedDict)
        self.in_memory = self._is_plain_dict and not any(map(is_dtensor, tensors.values()))
        self._tensors = tensors
        self._is_overwritten = is_overwritten
        self._gatherer = gatherer
        # Of the tensors that share memory with the model.
        self._host_copies: dict[str, Tensor] = {}
        for name in self.names:
            if not isinstance(name, str):
                raise TypeError(f"the source's names must be strings, got {name!r:.60}")
        if self._is_plain_dict and not self.in_memory:
            gatherer.find_ties(tensors)

    def outline(self) -> Outline:
        if not self._is_plain_dict:
            return dict.fromkeys(self.names)
        # Anything but a tensor is refused once it is read, unless its name is skipped.
        return {
            name: outline_of_tensor(each) if isinstance(each, Tensor) else type(each).__name__
            for name, each in self._tensors.items()
        }

    def read(self, names: Sequence[str], for_validation: bool = False) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            tensor = self._get(name)
            if is_dtensor(tensor):
                tensor = self._gatherer.read(name, tensor, for_validation=for_validation)
            elif not self._is_plain_dict and name != names[-1]:
                # The mapping may make the next tensor in the same buffer.
                tensor = tensor.clone()
            tensors[name] = tensor
        return tensors

    def _get(self, name: str) -> Tensor:
        if name in self._host_copies:
            return self._host_copies[name]
        tensor = check_source_tensor(name, self._tensors[name])
        if not is_dtensor(tensor) and self._is_overwritten(name, tensor):
            tensor = tensor.to("cpu", copy=True)
            self._host_copies[name] = tensor
        return tensor


class _SafetensorsIndex(TypedDict):
    # For each tensor, the name of its file.
    weight_map: dict[str, str]


class FileSource:
    """A safetensors file, an index of such files, a folder of them, or a list of them.

    Of a list, exactly those files are read, with the config beside the first. If two of them have
    the same name, the later one counts, as in transformers.

    Each header is parsed once, and nothing that has been read stays in memory.

    Attributes:
        folder: Where the config is.
    """

    in_memory = False

    @postponing_full_collections()
    def __init__(self, path: _PathLike | Sequence[_PathLike]) -> None:
        self._file_of_name: dict[str, SafetensorsFile] = {}
        if isinstance(path, str | os.PathLike):
            self._add_location(_existing_path(path))
        else:
            self._add_list([_existing_path(each) for each in path])
        self.names: Sequence[str] = list(self._file_of_name)

    def describe(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """Return a tensor's dtype and shape, without reading it."""
        return self._file_of_name[name].describe(name)

    def outline(self) -> Outline:
        outline: dict[str, str | None] = dict.fromkeys(self.names)
        for name in outline:
            # A tensor for which torch has no dtype is refused only if it is read.
            with suppress(ValueError):
                outline[name] = _in_words(*self.describe(name))
        return outline

    def read(self, names: Sequence[str], for_validation: bool = False) -> dict[str, Tensor]:
        tensors = {}
        names_by_file: dict[SafetensorsFile, list[str]] = {}
        for name in names:
            if for_validation and self.holds_quantized_values(name):
                tensors[name] = self.zeros_like(name)
            else:
                names_by_file.setdefault(self._file_of_name[name], []).append(name)
        for file, names_in_file in names_by_file.items():
            tensors |= file.read(names_in_file)
        return {name: tensors[name] for name in names}

    def file_of(self, name: str) -> "SafetensorsFile":
        return self._file_of_name[name]

    def zeros_like(self, name: str) -> Tensor:
        """Return a stand-in for a tensor, which takes no memory."""
        dtype, shape = self.describe(name)
        zero = torch.zeros(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)
        return zero.expand(shape)

    def holds_quantized_values(self, name: str) -> bool:
        """Validation never looks at those, and they are most of a quantized checkpoint."""
        if not name.endswith((*VALUES, GPT_OSS_VALUES)):
            return False
        dtype, shape = self.describe(name)
        return len(shape) >= 2 and dtype not in SOURCE_FLOATS

    def _add_location(self, location: Path) -> None:
        is_folder = os.path.isdir(location)
        self.folder = location if is_folder else location.parent
        self.config = _read_quantization_config(self.folder)
        for path in _find_weight_files(location) if is_folder else [location]:
            if _is_index(path):
                self._add_index(path)
            else:
                self._add_file(_open_file(path))

    def _add_list(self, paths: Sequence[Path]) -> None:
        if not paths:
            raise ValueError("the list of safetensors files is empty")
        self.folder = paths[0].parent
        self.config = _read_quantization_config(self.folder)
        for path in paths:
            file = _open_file(path)
            self._file_of_name |= dict.fromkeys(file.names, file)

    def _add_file(self, file: "SafetensorsFile") -> None:
        for name in file.names:
            first_file = self._file_of_name.setdefault(name, file)
            if first_file is not file:
                raise ValueError(f"{name} is in both {first_file.path} and {file.path.name}")

    def _add_index(self, index: Path) -> None:
        content = convert(index, read_mapping(index, MAX_INDEX_BYTES), _SafetensorsIndex)
        listed_files: dict[str, SafetensorsFile] = {}
        for name, file_name in content["weight_map"].items():
            if file_name not in listed_files:
                if "\0" in file_name or Path(file_name).name != file_name:
                    raise ValueError(
                        f"{index}: {file_name!r:.100} is not the name of a file beside it"
                    )
                listed_files[file_name] = _open_file(index.parent / file_name)
            file = listed_files[file_name]
            if name not in file:
                raise ValueError(f"{file.path} lacks {name}, which {index.name} places there")
            self._file_of_name[name] = file


def _open_file(path: Path) -> "SafetensorsFile":
    # This imports msgspec, which `import glowplug` must not.
    from glowplug.checkpoints.safetensors_file import SafetensorsFile

    return SafetensorsFile(path)


def _existing_path(path: _PathLike) -> Path:
    location = Path(os.path.expanduser(path))
    if not os.fspath(path) or not os.path.exists(location):
        raise ValueError(f"{os.fspath(path)!r:.200} is no file or folder")
    return location


def _is_index(file: Path) -> bool:
    return file.name.lower().endswith(_INDEX_SUFFIX)


def _find_weight_files(folder: Path) -> list[Path]:
    """Return `model.safetensors` or its index, else any other index, else all safetensors files."""
    try:
        # macOS leaves a hidden twin of each file on other file systems.
        files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    except OSError as error:
        raise ValueError(f"{folder}: {error.strerror}") from error
    indexes = [file for file in files if _is_index(file)]
    weight_files = [file for file in files if file.name.lower().endswith(_FILE_SUFFIX)]
    with_usual_name = [
        file for file in indexes + weight_files if file.name.lower().startswith("model.safetensors")
    ]

    for candidates in (with_usual_name, indexes):
        if len(candidates) > 1:
            first, second = candidates[:2]
            raise ValueError(
                f"{folder} has both {first.name} and {second.name}; name the one to read"
            )
        if candidates:
            return candidates
    if not weight_files:
        raise ValueError(f"{folder} has no safetensors file; pickled weights are never loaded")
    return weight_files


def _read_quantization_config(folder: Path) -> Any:
    """Return ModelOpt's file if it quantizes weights, else the section of `config.json`."""
    modelopt_file = find_file(folder, "hf_quant_config.json")
    if modelopt_file is not None:
        content = read_mapping(modelopt_file)
        section = content.get("quantization", content)
        if isinstance(section, dict) and section.get("quant_algo"):
            return content
    config_file = find_file(folder, "config.json")
    config = {} if config_file is None else read_mapping(config_file)
    section = config.get("quantization_config")
    if section is None and isinstance(text_config := config.get("text_config"), dict):
        section = text_config.get("quantization_config")
    return with_side_file(section, folder)
