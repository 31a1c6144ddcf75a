"""The time and extra memory of `WeightManager.reload`, beside a plain copy of the same bytes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import MISSING, fields
from itertools import accumulate

import torch
from torch import Tensor, nn

from glowplug.backends.layout import Layout
from glowplug.bench.cases import Case
from glowplug.bench.results import Result, reason
from glowplug.formats import QuantizedWeight, get_format, quantize
from glowplug.jit.stub import stubbed_launches
from glowplug.layers import LAYERS
from glowplug.layers.base import Layer
from glowplug.ops import OPS
from glowplug.ops.samples import RandomTensors
from glowplug.ops.spec import WeightedSpec
from glowplug.target import Target
from glowplug.tuning.timing import US_PER_SECOND, Run, Timing
from glowplug.weights import WeightManager

# A layer's weights by role.
Weights = dict[str, QuantizedWeight]

PEER = "copy_"
# The timing stops after this many samples or this many seconds, whichever comes first.
_MAX_SAMPLES = 15
_MAX_SECONDS = 2.0
# The back end of the layers, and what the checkpoint holds. Of quantized weights, torch only makes
# a copy, and Triton also repacks them. Dense ones are quantized into place by a kernel.
_SCENARIOS = (("torch", "quantized"), ("triton", "quantized"), ("triton", "dense"))


def measure_reloads(case: Case, device: torch.device, target: Target) -> Iterator[Result]:
    """Yield a result for each scenario. The model has `case.tokens` equal layers."""
    assert isinstance(case.spec, WeightedSpec)
    spec, num_layers, random = _plain_spec(case.spec), case.tokens, RandomTensors(device)
    dense, quantized = _random_weights(spec, random)
    checkpoints = {
        "dense": _as_modelopt_tensors(dense),
        "quantized": _as_modelopt_tensors(quantized),
    }
    arguments = OPS[spec.op].layer_arguments(spec, quantized, random)
    for backend, source in _SCENARIOS:
        label = f"{num_layers} layers, {source}, {backend}"
        # A kernel quantizes dense weights. With no GPU to run it, only the host's work is left.
        host_only = device.type == "cpu" and source == "dense" and get_format(spec.format).quantized
        result = Result.of("reload", case, label)
        result.facts["host_only"] = host_only
        try:
            # Without a GPU, Triton's layers exist only while launches are stubbed.
            with stubbed_launches(target) if device.type == "cpu" else nullcontext():
                layers = [LAYERS[spec.op](**arguments, backend=backend) for _ in range(num_layers)]
                _measure(result, layers, checkpoints[source], device, check=not host_only)
        except Exception as error:
            result.failure = reason(error)
        yield result


def _plain_spec(spec: WeightedSpec) -> WeightedSpec:
    """Keep only the sizes, the format and the dtype: the checkpoint has nothing but weights."""
    sizes = {
        each.name: getattr(spec, each.name) for each in fields(spec) if each.default is MISSING
    }
    return type(spec)(**sizes, format=spec.format, dtype=spec.dtype)


def _random_weights(spec: WeightedSpec, random: RandomTensors) -> tuple[Weights, Weights]:
    """Return a layer's weights twice: dense, and in the spec's format."""
    dense: Weights = {}
    quantized: Weights = {}
    for group in OPS[spec.op].weight_groups(spec):
        tensors = [random.normal(*group.shape).to(spec.dtype) for _ in group.roles]
        dense.update(zip(group.roles, quantize(tensors, "bf16"), strict=True))
        quantized.update(zip(group.roles, quantize(tensors, spec.format), strict=True))
    return dense, quantized


def _as_modelopt_tensors(weights: Weights) -> dict[str, Tensor]:
    """Return one layer's tensors under ModelOpt's names, which list experts one by one."""
    tensors: dict[str, Tensor] = {}
    for role, weight in weights.items():
        has_experts = len(weight.shape) == 3
        if has_experts:
            for expert in range(weight.shape[0]):
                tensors |= _matrix_tensors(f"{expert}.{role}_proj.", weight[expert])
        else:
            # A `Linear` has only this one weight, so its names need no prefix.
            tensors |= _matrix_tensors("", weight)
    return tensors


def _matrix_tensors(prefix: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    tensors = {f"{prefix}weight": weight.values}
    if weight.scales is not None:
        tensors[f"{prefix}weight_scale"] = weight.scales
    if weight.global_scale is not None:
        name = "weight_scale" if weight.scales is None else "weight_scale_2"
        # We keep a global scale for each row. A checkpoint stores a shared one only once.
        is_shared = get_format(weight.format).shares_global_scale
        tensors[prefix + name] = weight.global_scale[0] if is_shared else weight.global_scale
    return tensors


def _measure(
    result: Result,
    layers: list[Layer],
    one_layer: Mapping[str, Tensor],
    device: torch.device,
    *,
    check: bool,
) -> None:
    """Reload every layer from the tensors of `one_layer`, `check` them, and fill in `result`."""
    model = nn.ModuleList(layers)
    manager = WeightManager(model)
    checkpoint = {
        f"{index}.{name}": tensor
        for index in range(len(layers))
        for name, tensor in one_layer.items()
    }
    copies = [(torch.zeros_like(tensor), tensor) for tensor in checkpoint.values()]

    def reload() -> None:
        manager.reload(checkpoint)

    def plain_copy() -> None:
        for destination, source in copies:
            destination.copy_(source)

    expected = {name: tensor.clone() for name, tensor in layers[0].state_dict().items()}
    for buffer in model.buffers():
        buffer.view(-1).view(torch.uint8).zero_()
    extra_bytes = peak_extra_bytes(reload, device)
    for name, tensor in layers[-1].state_dict().items():
        if check and not torch.equal(_as_bytes(tensor), _as_bytes(expected[name])):
            raise RuntimeError(f"the reloaded {name} is not that of a new layer")

    result.timing, result.peers[PEER] = _time_in_turns([reload, plain_copy], device)
    result.facts |= {
        "extra_bytes": extra_bytes,
        "layer_bytes": sum(buffer.nbytes for buffer in layers[0].buffers()),
        "repacks": layers[0].selection.plan.layout != Layout(),
    }


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _time_in_turns(runs: list[Run], device: torch.device) -> list[Timing]:
    """Time each run on the wall clock. They take turns, so that noise hits them alike."""
    times_us: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + _MAX_SECONDS
    for _ in range(_MAX_SAMPLES):
        for run, times in zip(runs, times_us, strict=True):
            start = time.perf_counter()
            run()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append((time.perf_counter() - start) * US_PER_SECOND)
        if time.perf_counter() >= deadline:
            break
    return [Timing.of(times) for times in times_us]


def peak_extra_bytes(run: Run, device: torch.device) -> int:
    """Return the most that torch's allocator holds during `run`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, so add up the profiler's events. A free is negative.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
        run()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
