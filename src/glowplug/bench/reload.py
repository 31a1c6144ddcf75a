"""The time and extra memory of `WeightManager.reload`, beside a plain copy of the same bytes."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor, nn

from glowplug.backends.base import Layout
from glowplug.bench.cases import Case
from glowplug.bench.results import Result, reason
from glowplug.bench.timing import Run, Timing
from glowplug.formats import QuantizedWeight, get_format, quantize
from glowplug.jit.stub import stubbed_launches
from glowplug.layers import Linear, MoE
from glowplug.ops import GemmSpec, MoeSpec
from glowplug.target import Target
from glowplug.weights import WeightManager

PEER = "copy_"
_SAMPLES, _SECONDS = 15, 2.0


def measure_reloads(case: Case, device: torch.device, target: Target) -> Iterator[Result]:
    """`case.tokens` counts the model's layers. The torch back end stands for no repacking."""
    spec = case.spec
    assert isinstance(spec, GemmSpec | MoeSpec)
    dense = _random_weights(spec, device)
    first = quantize([w for role, w in dense.items() if role != "down"], spec.format)
    packed = dict(zip(dense, first, strict=False))
    if "down" in dense:
        packed["down"] = quantize(dense["down"], spec.format)
    sources = {"quantized": packed, "dense": {r: quantize(w, "bf16") for r, w in dense.items()}}
    for backend, kind in ("torch", "quantized"), ("triton", "quantized"), ("triton", "dense"):
        result = Result.of("reload", case, f"{case.tokens} layers, {kind}, {backend}")
        try:
            with stubbed_launches(target) if device.type == "cpu" else nullcontext():
                layers = [_layer(spec, packed, backend) for _ in range(case.tokens)]
                _measure(result, layers, _checkpoint(sources[kind]), device)
        except Exception as error:
            result.failure = reason(error)
        yield result


def _random_weights(spec: GemmSpec | MoeSpec, device: torch.device) -> dict[str, Tensor]:
    shapes: dict[str, tuple[int, ...]]
    if isinstance(spec, GemmSpec):
        shapes = {"weight": (spec.n, spec.k)}
    else:
        up = spec.num_experts, spec.intermediate_size, spec.hidden_size
        shapes = {"gate": up, "up": up, "down": (up[0], up[2], up[1])}
    return {role: torch.randn(s, device=device).to(spec.dtype) for role, s in shapes.items()}


def _layer(
    spec: GemmSpec | MoeSpec, weights: dict[str, QuantizedWeight], backend: str
) -> Linear | MoE:
    if isinstance(spec, GemmSpec):
        return Linear(weights["weight"], dtype=spec.dtype, backend=backend)
    gate, up, down = weights.values()
    return MoE(gate, up, down, top_k=spec.top_k, dtype=spec.dtype, backend=backend)


def _checkpoint(weights: dict[str, QuantizedWeight]) -> dict[str, Tensor]:
    """One layer under ModelOpt's names, with its experts one by one."""
    modules = (
        {"": weights["weight"]}
        if "weight" in weights
        else {
            f"{expert}.{role}_proj.": weight[expert]
            for role, weight in weights.items()
            for expert in range(weight.shape[0])
        }
    )
    tensors: dict[str, Tensor] = {}
    for prefix, weight in modules.items():
        outer = weight.global_scale
        if outer is not None and get_format(weight.format).shares_global_scale:
            outer = outer[0]
        scales = [scale for scale in (weight.scales, outer) if scale is not None]
        names = (prefix + name for name in ("weight", "weight_scale", "weight_scale_2"))
        tensors |= dict(zip(names, [weight.values, *scales], strict=False))
    return tensors


def _measure(
    result: Result, layers: list[Linear | MoE], one: dict[str, Tensor], device: torch.device
) -> None:
    manager, expected = WeightManager(nn.ModuleList(layers)), layers[0].state_dict()
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    source = {f"{i}.{name}": t for i in range(len(layers)) for name, t in one.items()}
    copies = [(torch.zeros_like(tensor), tensor) for tensor in source.values()]
    for buffer in manager.model.buffers():
        buffer.view(-1).view(torch.uint8).zero_()

    def copy() -> None:
        for destination, tensor in copies:
            destination.copy_(tensor)

    extra = peak_extra_bytes(lambda: manager.reload(source), device)
    for name, tensor in layers[-1].state_dict().items():
        if not torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (tensor, expected[name]))):
            raise RuntimeError(f"the reloaded {name} is not that of a new layer")
    result.timing, result.peers[PEER] = _time([lambda: manager.reload(source), copy], device)
    size = sum(buffer.nbytes for buffer in layers[0].buffers())
    repacks = layers[0].selection.plan.layout != Layout()
    result.facts |= {"extra_bytes": extra, "layer_bytes": size, "repacks": repacks}


def _time(runs: list[Run], device: torch.device) -> list[Timing]:
    samples: list[list[float]] = [[] for _ in runs]
    end = time.perf_counter() + _SECONDS
    while len(samples[0]) < _SAMPLES and time.perf_counter() < end:
        for run, times in zip(runs, samples, strict=True):
            start = time.perf_counter()
            run()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append((time.perf_counter() - start) * 1e6)
    return [Timing.of(times) for times in samples]


def peak_extra_bytes(run: Run, device: torch.device) -> int:
    """Return the most that torch's allocator holds during `run`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
        run()
    assert profile.kineto_results is not None
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(sizes, initial=0))
