"""Measure how the CPU time to read a checkpoint grows with its number of tensors.

    python scripts/read_time.py [--transformers] [--runs N] [CASE ...]

Each case is a folder of tiny random NVFP4 matrices, in two sizes. The larger has about ten times
the tensors. A time is the median of several runs on the CPU, with the files in the page cache.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import glowplug as gp

WIDTH = 32
GROWTH = 10
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
PRODUCTS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Case:
    """The smaller checkpoint, and the field that is `GROWTH` times as large in the other."""

    grows: str
    layers: int
    experts: int
    tensors_per_file: int | None = None
    has_patterns: bool = False

    def grown(self, factor: int) -> "Case":
        return replace(self, **{self.grows: factor * getattr(self, self.grows)})


CASES = {
    "experts": Case("experts", layers=10, experts=64),
    "layers": Case("layers", layers=5, experts=128),
    "small-layers": Case("layers", layers=30, experts=2),
    "files": Case("layers", layers=5, experts=128, tensors_per_file=32),
    "patterns": Case("layers", layers=30, experts=2, has_patterns=True),
}


def write_checkpoint(folder: Path, case: Case) -> int:
    """Write a Qwen3-MoE as ModelOpt would, and return the number of its tensors."""
    matrix = {
        "weight": torch.randint(256, (WIDTH, WIDTH // 2), dtype=torch.uint8),
        "weight_scale": torch.ones(WIDTH, WIDTH // 16).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.01),
        "input_scale": torch.tensor(0.01),
    }
    tensors = {
        name: torch.ones(WIDTH, WIDTH) for name in ("model.embed_tokens.weight", "lm_head.weight")
    }
    tensors["model.norm.weight"] = torch.ones(WIDTH)
    for layer in range(case.layers):
        block = f"model.layers.{layer}"
        modules = [f"self_attn.{name}" for name in ATTENTION]
        modules += [f"mlp.experts.{e}.{name}" for e in range(case.experts) for name in PRODUCTS]
        for module in modules:
            tensors |= {f"{block}.{module}.{name}": t.clone() for name, t in matrix.items()}
        tensors[f"{block}.mlp.gate.weight"] = torch.ones(case.experts, WIDTH)
        for norm in (
            "input_layernorm",
            "post_attention_layernorm",
            "self_attn.q_norm",
            "self_attn.k_norm",
        ):
            tensors[f"{block}.{norm}.weight"] = torch.ones(WIDTH)

    if case.tensors_per_file is None:
        save_file(tensors, folder / "model.safetensors")
    else:
        names, weight_map = list(tensors), {}
        for start in range(0, len(names), case.tensors_per_file):
            file, shard = f"model-{start}.safetensors", names[start : start + case.tensors_per_file]
            save_file({name: tensors[name] for name in shard}, folder / file)
            weight_map |= dict.fromkeys(shard, file)
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(_config(case)))
    return len(tensors)


def _config(case: Case) -> dict:
    ignored = ["lm_head"]
    if case.has_patterns:
        ignored += [f"model.layers.{layer}.mlp.gate*" for layer in range(case.layers)]
    sizes = ["hidden_size", "head_dim", "intermediate_size", "moe_intermediate_size", "vocab_size"]
    return dict.fromkeys(sizes, WIDTH) | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": case.layers,
        "num_experts": case.experts,
        "num_experts_per_tok": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "tie_word_embeddings": False,
        "quantization_config": {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "ignore": ignored,
        },
    }


def empty_model(case: Case) -> nn.Module:
    """Return the checkpoint's modules on the meta device, without transformers."""
    with torch.device("meta"):
        matrix = torch.empty(WIDTH, WIDTH, dtype=torch.bfloat16)
        experts = torch.empty(case.experts, WIDTH, WIDTH, dtype=torch.bfloat16)
        blocks = nn.ModuleList()
        for _ in range(case.layers):
            attention = {name: gp.Linear(matrix) for name in ATTENTION}
            attention |= {name: nn.RMSNorm(WIDTH) for name in ("q_norm", "k_norm")}
            mlp = {
                "gate": nn.Linear(WIDTH, case.experts, bias=False),
                "experts": gp.MoE(experts, experts, experts, top_k=1),
            }
            block = {"self_attn": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp)}
            block |= {
                f"{name}_layernorm": nn.RMSNorm(WIDTH) for name in ("input", "post_attention")
            }
            blocks.append(nn.ModuleDict(block))
        decoder = {"embed_tokens": nn.Embedding(WIDTH, WIDTH), "norm": nn.RMSNorm(WIDTH)}
        decoder = nn.ModuleDict(decoder | {"layers": blocks})
        return nn.ModuleDict({"model": decoder, "lm_head": nn.Linear(WIDTH, WIDTH, bias=False)})


def cpu_seconds(folder: Path, case: Case, *, use_transformers: bool) -> float:
    model = None if use_transformers else empty_model(case)
    gc.collect()
    start = time.process_time()
    if model is None:
        model = gp.hf.load(folder, device="cpu")
    else:
        gp.WeightManager(model).load(folder, "cpu")
    return time.process_time() - start


def measure(case: Case, runs: int, use_transformers: bool) -> tuple[list[int], list[float]]:
    """Return the number of tensors and the median seconds, for the smaller and the larger size."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        sizes = {Path(small): case, Path(large): case.grown(GROWTH)}
        counts = [write_checkpoint(folder, size) for folder, size in sizes.items()]
        seconds: dict[Path, list[float]] = {folder: [] for folder in sizes}
        # The sizes take turns, so that a change in the machine's speed affects both.
        for _ in range(runs):
            for folder, size in sizes.items():
                seconds[folder].append(cpu_seconds(folder, size, use_transformers=use_transformers))
    return counts, [statistics.median(times) for times in seconds.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--transformers", action="store_true", help="time all of gp.hf.load")
    parser.add_argument("--runs", type=int, default=7, help="how often each folder is read")
    arguments = parser.parse_args()
    # Imports and caches of the first load would flatter the ratio.
    with tempfile.TemporaryDirectory() as scratch:
        first = Case("layers", layers=1, experts=2, has_patterns=True)
        write_checkpoint(Path(scratch), first)
        cpu_seconds(Path(scratch), first, use_transformers=arguments.transformers)
    for name in arguments.cases:
        counts, times = measure(CASES[name], arguments.runs, arguments.transformers)
        print(
            f"{name}: {counts[0]} tensors in {times[0]:.2f} s, {counts[1]} in {times[1]:.2f} s: "
            f"{counts[1] / counts[0]:.1f}x the tensors, {times[1] / times[0]:.1f}x the time",
            flush=True,
        )


if __name__ == "__main__":
    main()
