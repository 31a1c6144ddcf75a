"""What the dry runs of b12x and FlashInfer share.

A dry run is a process whose host tensors claim to be on a GPU. The library's own Python code runs
in full, kernels are counted instead of launched, and a CPU reference fills in their output.
"""

import json
import traceback

import pytest
import torch

from glowplug.backends.b12x.dry_run import CPU, GPU
from glowplug.bench.peers.base import Unavailable
from glowplug.bench.problems import Operands, make_problem
from glowplug.target import Target
from tests.support import python


def find(peers, name, case):
    (peer,) = (peer for peer in peers if (peer.name, peer.op) == (name, case.spec.op))
    return peer


def refusal(peer, case):
    with pytest.raises(Unavailable) as raised:
        peer.prepare(make_problem(case, Operands(CPU)))
    return str(raised.value)


def pretend(monkeypatch, target):
    monkeypatch.setattr(Target, "detect", lambda device: Target.parse(target))


def _contents(problem):
    tensors = [each for each in problem.inputs if isinstance(each, torch.Tensor)]
    for weight in problem.weights.values():
        tensors += weight.tensors().values()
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
