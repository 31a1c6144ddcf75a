"""What the dry runs of b12x and FlashInfer share.

A dry run is a process whose host tensors claim to be on a GPU. The library's own Python code runs
in full, kernels are counted instead of launched, and a CPU reference fills in their output.
"""

import json
import traceback
from functools import wraps

import pytest
import torch

from glowplug.bench.peers.base import Unavailable
from glowplug.bench.problems import Operands, make_problem
from glowplug.formats import QuantizedWeight
from glowplug.target import Target
from tests.support import python

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_FACTORIES = ("empty", "zeros", "ones", "full")


def find(peers, name, case):
    (peer,) = (peer for peer in peers if (peer.name, peer.op) == (name, case.spec.op))
    return peer


def refusal(peer, case):
    with pytest.raises(Unavailable) as raised:
        peer.prepare(make_problem(case, Operands(CPU)))
    return str(raised.value)


def pretend(monkeypatch, target):
    monkeypatch.setattr(Target, "detect", lambda device: Target.parse(target))


def disguise_host_tensors():
    """This cannot be undone."""
    # Dynamo indexes torch's functions by identity as it is imported.
    import torch._dynamo

    def on_host(value):
        return CPU if isinstance(value, str | torch.device) and "cuda" in str(value) else value

    def keep_on_host(owner, name):
        real = getattr(owner, name)

        @wraps(real)
        def moved(*args, pin_memory=False, **kwargs):
            if torch._guards.active_fake_mode() is None:
                args, kwargs = map(on_host, args), {k: on_host(v) for k, v in kwargs.items()}
            return real(*args, **kwargs)

        setattr(owner, name, moved)

    for name in ("arange", "tensor", "as_tensor", "empty_strided", *_FACTORIES):
        keep_on_host(torch, name)
    for name in _FACTORIES:
        keep_on_host(torch, f"{name}_like")
        keep_on_host(torch.Tensor, f"new_{name}")
    keep_on_host(torch.Tensor, "to")
    true_device = torch.Tensor.device.__get__
    torch.Tensor.device = property(lambda t: GPU if true_device(t) == CPU else true_device(t))
    torch.Tensor.is_cuda = property(lambda t: t.device == GPU)
    torch.Tensor.get_device = lambda t: GPU.index


def follow(owner, name, after):
    """Let the real function run, then hand its result and arguments to `after`."""
    real = getattr(owner, name)

    def both(*args, **kwargs):
        result = real(*args, **kwargs)
        after(result, *args, **kwargs)
        return result

    setattr(owner, name, both)


def nvfp4_matrix(values, swizzled_scales):
    """Decode with b12x's reference code, which FlashInfer ships too."""
    from b12x.moe._shared.kernels import reference

    rows, k = len(values), 2 * values.shape[1]
    codes = reference._dequant_fp4(values, rows, k, reference._make_fp4_lut(CPU))
    scales = reference.unswizzle_block_scale(swizzled_scales, rows, k // 16)
    return codes.view(rows, k) * scales.repeat_interleave(16, 1)


def _contents(problem):
    held = vars(problem).items()
    tensors = [v for name, v in held if isinstance(v, torch.Tensor) and not name.startswith("_")]
    tensors += [t for _, v in held if isinstance(v, QuantizedWeight) for t in v.tensors().values()]
    return [tensor.flatten().view(torch.uint8).clone() for tensor in tensors]


def rehearse(peer, case, launches, compiles=lambda: 0):
    """Treat a peer as the runner does, and return what happened."""
    problem = make_problem(case, Operands(CPU))
    problem.device, before = GPU, _contents(problem)
    try:
        call = peer.prepare(problem)
        error = problem.error(call.finish(call.run()), call.quantized)
        launches.clear()
        compiled = compiles()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            call.run()
    except Unavailable as reason:
        return {"reason": str(reason)}
    except Exception:
        return {"crash": traceback.format_exc()}
    return {
        "error": error,
        "tolerance": call.tolerance or problem.tolerance(call.quantized),
        "captured launches": len(launches),
        "captured compiles": compiles() - compiled,
        "intact": all(map(torch.equal, before, _contents(problem))),
    }


def dry_run(module, folder, *arguments, **environment):
    path = folder / "outcomes.json"
    python("-m", f"tests.bench.{module}", path, *arguments, **environment)
    return json.loads(path.read_text())


def assert_ran(outcome):
    assert "error" in outcome, outcome.get("crash", outcome)
    assert outcome["error"] < outcome["tolerance"]
    assert outcome["captured launches"] > 0
    assert outcome["captured compiles"] == 0
    assert outcome["intact"]
