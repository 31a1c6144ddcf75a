"""A split model on GPUs: CUDA graphs with NCCL's collectives in them, and eager steps with gloo."""

import os

import pytest
import torch
import torch.distributed as dist

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from tests.hf.parallel.support import PROMPTS, saved
from tests.hf.support import error
from tests.parallel.support import on_ranks

pytestmark = pytest.mark.gpu

OPTIONS = {"quantize": "fp8_channel", "activations": "a16"}


def decode(model):
    """Return the logits of a prefill and of a decode step, and sampled tokens."""
    prompts = {name: tensor.to(model.device) for name, tensor in PROMPTS.items()}
    ids, cache = prompts["input_ids"][:1], gp.hf.PagedCache()
    logits = [model(chunk, None, None, cache).logits for chunk in ids.split([6, 1], dim=1)]
    tokens = model.generate(**prompts, max_new_tokens=8, do_sample=True)
    return torch.cat(logits, dim=1).float().cpu(), tokens.cpu()


def run_on_nccl(gloo, folder):
    os.environ.update(LOCAL_RANK=str(gloo.rank()), NCCL_SOCKET_IFNAME="lo")
    model = gp.hf.load(folder, group=dist.new_group(backend="nccl"), **OPTIONS)
    assert model.device == torch.device("cuda", gloo.rank())
    gp.warm_up(model, max_tokens=64, max_seqs=4)
    assert model.model.forward.can_replay_model(num_rows=2)
    torch.manual_seed(gloo.rank())
    with gp.freeze():
        return decode(model)


def run_on_gloo(group, folder):
    model = gp.hf.load(folder, group=group, device="cuda:0", **OPTIONS)
    with pytest.warns(UnsupportedWarning, match="only NCCL's collectives can be captured"):
        gp.warm_up(model, max_tokens=64, max_seqs=4)
    torch.manual_seed(group.rank())
    return decode(model)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(("run", "num_gpus"), [(run_on_nccl, 2), (run_on_gloo, 1)])
def test_two_ranks_match_one(run, num_gpus, family, tmp_path):
    if torch.cuda.device_count() < num_gpus:
        pytest.skip(f"it needs {num_gpus} GPUs")
    folder = saved(tmp_path, family)
    first, second = on_ranks(2, run, folder, timeout=500)
    expected, _ = decode(gp.hf.load(folder, **OPTIONS))
    assert error(first[0], expected) < 0.05
    assert all(map(torch.equal, first, second))
