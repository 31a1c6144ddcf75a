"""What binaries are made of, read from their machine code. Needs no GPU."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from glowplug._util.resources import default_jobs
from glowplug.bench.cases import sample_cases
from glowplug.bench.peers import vllm
from glowplug.bench.peers.base import Unavailable
from glowplug.bench.peers.vllm_source import VllmSource
from glowplug.bench.problems import Operands, make_problem
from glowplug.bench.results import reason
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.sass import disassemble
from glowplug.jit.stub import stubbed_launches
from glowplug.ops import Spec
from glowplug.target import Target

# A tile's rows, and what one turn of its main loop covers: a count and the name of its unit.
_Work = tuple[int, int, str]


def _describe(name: str, kernel: Any, work: _Work | None) -> dict[str, Any]:
    code, warps = disassemble(kernel.asm["cubin"]), kernel.metadata.num_warps
    facts = {
        "name": name,
        "registers": code.registers,
        "spill_bytes": code.spill_bytes,
        "shared_bytes": kernel.metadata.shared,
        "mma": list(code.mma),
        "load_bytes": max(code.load_bytes, default=None),
        "wgmma_hazards": list(code.hazards),
        "loop": None,
    }
    if work is not None and code.steady_loop:
        rows, count, unit = work
        facts["loop"] = {
            "instructions": len(code.steady_loop),
            "rows": rows,
            "cost": round(len(code.steady_loop) * 32 * warps / count, 2),
            "per": unit,
            "loads": {str(width): n for width, n in code.loop_load_bytes.items()},
            "pipelined": code.pipelined,
            "spills": code.loop_spills,
        }
    return facts


def _our_work(binary: Binary) -> _Work | None:
    sizes = binary.constants
    if "BLOCK_K" in sizes:
        matrices = 2 if binary.pointers.get("up_ptr") else 1
        return sizes["BLOCK_M"], matrices * sizes["BLOCK_N"] * sizes["BLOCK_K"], "weight"
    if "BLOCK_M" in sizes:
        return sizes["BLOCK_M"], sizes["BLOCK_M"] * sizes["BLOCK_N"], "score"
    return None


def _vllm_work(sizes: Mapping[str, Any]) -> _Work | None:
    if "BLOCK_SIZE_K" in sizes:
        return sizes["BLOCK_SIZE_M"], sizes["BLOCK_SIZE_N"] * sizes["BLOCK_SIZE_K"], "weight"
    if "BLOCK_M" in sizes:
        return sizes["BLOCK_M"], sizes["BLOCK_M"] * sizes["TILE_SIZE"], "score"
    return None


def inspect_binaries(
    binaries: Iterable[Binary], target: Target, jobs: int | None = None
) -> list[dict[str, Any]]:
    """Compile whatever is not yet built, and describe each binary."""

    def inspect(binary: Binary) -> dict[str, Any]:
        return _describe(binary.name, compiler.build(binary, target).kernel, _our_work(binary))

    with ThreadPoolExecutor(jobs or default_jobs()) as pool:
        return list(pool.map(inspect, binaries))


def inspect_vllm(specs: Iterable[Spec], target: Target, package: Path) -> list[dict[str, Any]]:
    """Describe the binaries that vLLM builds for `specs` in decode and in prefill."""
    peers = {peer.op: peer for peer in vllm.peers(VllmSource(package, target))}
    operands = Operands(torch.device("meta"))
    with stubbed_launches(target) as stub:
        for case in (case for spec in specs for case in sample_cases(spec, (1, 32, 512, 4096))):
            try:
                peers[case.spec.op].prepare(make_problem(case, operands)).run()
            except Unavailable:
                continue
            except Exception as error:
                raise ValueError(f"cannot build the vLLM at {package}: {reason(error)}") from error
        kernels = stub.loaded_kernels()
    described = {}
    for kernel in kernels:
        names = kernel.src.fn.arg_names
        sizes = {names[path[0]]: value for path, value in kernel.src.constants.items()}
        shown = [
            name.lower() if value is True else f"{name.lower()}={value}"
            for name, value in sizes.items()
            if value and name.startswith(("BLOCK_M", "BLOCK_SIZE_", "TILE", "IS_3D", "SWAP", "MUL"))
        ]
        launch = f"stages={kernel.metadata.num_stages}, warps={kernel.metadata.num_warps}"
        name = f"vLLM {kernel.name}[{', '.join([*shown, launch])}]"
        described[name] = _describe(name, kernel, _vllm_work(sizes))
    return [described[name] for name in sorted(described)]
