"""What binaries are made of, read from their machine code. Needs no GPU."""

import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from glowplug._util.resources import default_jobs
from glowplug.bench.cases import sample_cases
from glowplug.bench.peers import vllm
from glowplug.bench.peers.base import Peer, Unavailable, peers_of_op
from glowplug.bench.peers.vllm_source import VllmSource
from glowplug.bench.problems import Operands, make_problem
from glowplug.bench.results import reason
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.instructions import WARP_SIZE
from glowplug.jit.sass import MachineCode, disassemble
from glowplug.jit.stub import stubbed_launches
from glowplug.ops import Spec
from glowplug.target import Target

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

logger = logging.getLogger(__name__)

# vLLM chooses its tiles by the size of a call. These span decode and prefill.
_VLLM_TOKEN_COUNTS = (1, 32, 512, 4096)
# How the constexprs begin that tell one of vLLM's binaries from another.
_VLLM_SHOWN_CONSTANTS = ("BLOCK_M", "BLOCK_SIZE_", "TILE", "IS_3D", "SWAP", "MUL")


@dataclass(frozen=True)
class LoopFacts:
    """A binary's main loop.

    rows: the height of its tile.
    cost: the instructions that all threads together run for one `per`, a "weight" or a "score".
    loads: the number of global loads, by their bytes per thread.
    spills: the number of accesses to local memory.
    """

    instructions: int
    rows: int
    cost: float
    per: str
    loads: dict[str, int]
    pipelined: bool
    spills: int


@dataclass(frozen=True)
class BinaryFacts:
    """One entry in the JSON of `glowplug inspect`.

    load_bytes: the bytes per thread of the widest global load.
    loop: None unless the kernel loops over tiles of a GEMM or of attention.
    """

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    mma: list[str]
    load_bytes: int | None
    wgmma_hazards: list[str]
    loop: LoopFacts | None


@dataclass(frozen=True)
class _Tile:
    """The work of one iteration of a main loop: `elements` weights or attention scores."""

    rows: int
    elements: int
    element_name: str


def inspect_binaries(
    binaries: Iterable[Binary], target: Target, jobs: int | None = None
) -> list[BinaryFacts]:
    """Compile whatever is not yet built, and describe each binary."""

    def inspect(binary: Binary) -> BinaryFacts:
        kernel = compiler.build(binary, target).kernel
        return _describe(binary.name, kernel, _our_tile(binary))

    with ThreadPoolExecutor(jobs or default_jobs()) as pool:
        return list(pool.map(inspect, binaries))


def inspect_vllm(specs: Iterable[Spec], target: Target, package: Path) -> list[BinaryFacts]:
    """Describe the binaries that vLLM builds for those of `specs` that it can run."""
    source = VllmSource(package, target)
    with stubbed_launches(target) as stub:
        for spec in specs:
            # There is no peer for some ops, such as latent attention.
            for peer in peers_of_op(vllm.peers(source), spec.op):
                _compile_vllm(peer, spec, package)
        kernels = stub.loaded_kernels()

    facts_by_name = {}
    for kernel in kernels:
        constants = _constants_of(kernel)
        name = _vllm_binary_name(kernel, constants)
        facts_by_name[name] = _describe(name, kernel, _vllm_tile(constants))
    return [facts_by_name[name] for name in sorted(facts_by_name)]


def _describe(name: str, kernel: "CompiledKernel", tile: _Tile | None) -> BinaryFacts:
    code = disassemble(kernel.asm["cubin"])
    loop = None
    if tile is not None and code.steady_loop:
        loop = _describe_loop(code, tile, threads=WARP_SIZE * kernel.metadata.num_warps)
    return BinaryFacts(
        name=name,
        registers=code.registers,
        spill_bytes=code.spill_bytes,
        shared_bytes=kernel.metadata.shared,
        mma=list(code.mma),
        load_bytes=max(code.load_bytes, default=None),
        wgmma_hazards=list(code.hazards),
        loop=loop,
    )


def _describe_loop(code: MachineCode, tile: _Tile, threads: int) -> LoopFacts:
    instructions = len(code.steady_loop)
    return LoopFacts(
        instructions=instructions,
        rows=tile.rows,
        cost=round(instructions * threads / tile.elements, 2),
        per=tile.element_name,
        loads={str(width): count for width, count in code.loop_load_bytes.items()},
        pipelined=code.pipelined,
        spills=code.loop_spills,
    )


def _our_tile(binary: Binary) -> _Tile | None:
    """Read the tile from a binary's constexprs. A third party's kernel may have any, or none."""
    constants = binary.constants
    if "BLOCK_M" not in constants or "BLOCK_N" not in constants:
        return None
    rows, columns = constants["BLOCK_M"], constants["BLOCK_N"]
    if "BLOCK_K" not in constants:
        return _Tile(rows, rows * columns, "score")
    # MoE's first product reads a tile of the gate matrix and one of the up matrix.
    matrices = 2 if binary.pointers.get("up_ptr") else 1
    return _Tile(rows, matrices * columns * constants["BLOCK_K"], "weight")


def _vllm_tile(constants: Mapping[str, Any]) -> _Tile | None:
    if "BLOCK_SIZE_K" in constants:
        weights = constants["BLOCK_SIZE_N"] * constants["BLOCK_SIZE_K"]
        return _Tile(constants["BLOCK_SIZE_M"], weights, "weight")
    if "BLOCK_M" in constants:
        scores = constants["BLOCK_M"] * constants["TILE_SIZE"]
        return _Tile(constants["BLOCK_M"], scores, "score")
    return None


def _compile_vllm(peer: Peer, spec: Spec, package: Path) -> None:
    """Call vLLM's launcher at several sizes. With launches stubbed, that only compiles."""
    operands = Operands(torch.device("meta"))
    for case in sample_cases(spec, _VLLM_TOKEN_COUNTS):
        try:
            peer.prepare(make_problem(case, operands)).run()
        except Unavailable as refusal:
            logger.info("vLLM is left out for %s at size %s: %s", case.layer, case.size, refusal)
        except Exception as error:
            raise ValueError(f"cannot build the vLLM at {package}: {reason(error)}") from error


def _constants_of(kernel: "CompiledKernel") -> dict[str, Any]:
    """Return the constexprs by name. Triton keys each by a tuple that starts with its position."""
    names = kernel.src.fn.arg_names
    return {names[path[0]]: value for path, value in kernel.src.constants.items()}


def _vllm_binary_name(kernel: "CompiledKernel", constants: Mapping[str, Any]) -> str:
    details = []
    for name, value in constants.items():
        if value and name.startswith(_VLLM_SHOWN_CONSTANTS):
            details.append(name.lower() if value is True else f"{name.lower()}={value}")
    details.append(f"stages={kernel.metadata.num_stages}")
    details.append(f"warps={kernel.metadata.num_warps}")
    return f"vLLM {kernel.name}[{', '.join(details)}]"
