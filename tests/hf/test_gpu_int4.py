"""int4 checkpoints on a GPU: loading, CUDA graphs, reloads in place and saving."""

import pytest
import torch
from safetensors.torch import load_file

import glowplug as gp
from tests.checkpoints.int4_exports import Export
from tests.hf.support import error, padded
from tests.hf.test_gpu import logits
from tests.hf.test_int4 import FILE, exported

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:the checkpoint has act-order")]


@pytest.mark.parametrize(
    ("family", "export"),
    [
        ("llama", Export("awq")),
        ("llama", Export("gptq", 64, act_order=True)),
        ("mixtral", Export("ct", 32, symmetric=True, act_order=True)),
    ],
    ids=str,
)
def test_graphs_follow_reloads_and_outlast_saving(family, export, tmp_path, monkeypatch):
    # Every expert is chosen, so that rounding cannot tip the routing.
    changes = {"num_experts_per_tok": 4} if family == "mixtral" else {}
    first, second = (exported(tmp_path / name, family, export, **changes) for name in "ab")
    model = gp.hf.load(tmp_path / "a", device="cuda", dtype=torch.float16, strict=True)
    assert len(model.glowplug_report.fused) == 1
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    gp.warm_up(model, max_tokens=64, cudagraph_capture_sizes=[4], max_seq_len=256)
    replays.clear()
    batch = padded(9, 2, 5)
    on_gpu = {name: tensor.cuda() for name, tensor in batch.items()}
    manager = gp.WeightManager(model)

    with gp.freeze():
        assert error(logits(model, on_gpu), logits(first, batch)) < 2e-2
        assert manager.reload(tmp_path / "b").graphs_valid
        assert error(logits(model, on_gpu), logits(second, batch)) < 2e-2
        assert manager.reload(load_file(tmp_path / "a" / FILE, device="cuda")).graphs_valid
        assert error(logits(model, on_gpu), logits(first, batch)) < 2e-2

        # Dense weights are quantized on the GPU. The model on the CPU takes what that gave.
        assert manager.reload(second.state_dict()).graphs_valid
        model.save_pretrained(tmp_path / "saved")
        found = logits(model, on_gpu)
    on_cpu = gp.hf.load(tmp_path / "saved", device="cpu", dtype=torch.float32)
    assert error(found, logits(on_cpu, batch)) < 2e-2
    assert error(found, logits(second, batch)) < error(found, logits(first, batch)) / 2
    assert (len(replays), len(set(replays))) == (12, 1)
