"""Each example runs as it stands, and its results are checked."""

import re
import runpy

import pytest
import torch

import glowplug as gp
from tests.decoder.support import Design, oracle
from tests.hf.real import smol_folder
from tests.support import ROOT


def run(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


def test_generate(capsys):
    smol_folder()
    model = run("generate")["model"]
    assert capsys.readouterr().out.startswith("The planets are Mercury, Venus, Earth, Mars")
    assert {m.spec.format for m in model.modules() if isinstance(m, gp.Linear)} == {"fp8_channel"}


def test_reload_learns_and_leaves_the_sampler_as_a_fresh_one(capsys):
    example, out = run("reload"), capsys.readouterr().out
    rewards = [float(text) for text in re.findall(r"reward (\S+), graphs valid: True", out)]
    assert (len(rewards), rewards[0]) == (10, pytest.approx(0.5, abs=0.2))
    assert rewards[-1] > 0.8
    trainer, sampler = example["trainer"], example["sampler"]
    fresh = gp.hf.convert(trainer, quantize="fp8_block").state_dict()
    assert fresh.keys() == sampler.state_dict().keys()
    for name, tensor in sampler.state_dict().items():
        assert torch.equal(tensor.float(), fresh[name].to(tensor.dtype).float()), name


def test_grpo_learns_and_the_samplers_log_probabilities_follow_the_trainers(monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    example = run("grpo")
    rewards, gaps, trained = example["rewards"], example["gaps"], example["trainer"].model
    assert (len(gaps), example["manager"].version) == (5, 5)
    assert rewards[-1] > rewards[0] + 0.2
    assert max(gaps) < 0.03
    with pytest.raises(gp.AsleepError):
        example["sampler"](torch.tensor([[2]]))

    # A sampler that had kept its first weights would be far off.
    ids = torch.randint(2, 32, (8, 6), device=example["device"])
    with torch.no_grad():
        latest = trained(ids).logits.log_softmax(-1)
        with trained.disable_adapter():
            first = trained(ids).logits.log_softmax(-1)
    assert (latest - first).abs().mean() > 0.3


@torch.no_grad()
def test_the_engine_gives_each_request_what_it_would_get_alone(capsys):
    example = run("engine")
    model, requests = example["model"], example["requests"]
    assert len(capsys.readouterr().out.splitlines()) == len(requests) > example["MAX_SEQS"]
    design = Design(example["FEATURES"], rope_base=example["ROPE_BASE"])
    for request, (prompt, new) in zip(requests, example["sizes"], strict=True):
        assert len(request.tokens) == prompt + new
        ids = torch.tensor(request.tokens, device=example["device"])
        hidden = oracle(design, model.blocks, model.norm, model.embed(ids[:-1]).cpu())
        logits = model.head(hidden.to(model.head.weight))[prompt - 1 :].float()
        # Rounding may break a near tie either way.
        assert (logits.amax(1) - logits.gather(1, ids[prompt:, None])[:, 0]).max() < 0.05
