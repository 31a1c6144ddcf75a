"""What a step of two real models launches, counted on the meta device for each target."""

import json
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.jit.runtime import Runtime

pytest.importorskip("transformers")
# Older releases of transformers know the cache by no other name.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

# The sizes of Llama-3.1-8B and of Qwen3-30B-A3B, each with the format that it is served in.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
MODELS = {"llama": (LLAMA, "nvfp4"), "qwen3-moe": (QWEN3_MOE, "fp8_block")}
ALLOCATIONS = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach")


class TorchLaunches(TorchDispatchMode):
    """Lists the operators that write a tensor on the device. Each is at least one launch."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        outputs = result if isinstance(result, tuple | list) else [result]
        on_device = any(isinstance(each, torch.Tensor) and each.is_meta for each in outputs)
        if on_device and not op.is_view and not name.startswith(ALLOCATIONS):
            self.names.append(f"torch {name}")
        return result


@pytest.fixture
def launched(monkeypatch):
    """The binaries launched so far. Their arguments are checked, and nothing is compiled."""
    binaries = []

    def record(self, binary, grid, *arguments):
        binary.check_arguments(grid, arguments)
        binaries.append(binary)

    monkeypatch.setattr(Runtime, "compiles", False)
    monkeypatch.setattr(Runtime, "launch", record)
    return binaries


def save_config(folder, name, num_blocks):
    config, _ = MODELS[name]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": num_blocks}))
    return folder


def tokens(rows, count):
    return torch.zeros(rows, count, dtype=torch.long, device="meta")


def launches_per_block(name, folder, launched, num_new=1, **options):
    """A hook would change how a block runs, so a block is the difference between two depths."""
    steps = []
    for num_blocks in 2, 3:
        config = save_config(folder, name, num_blocks)
        # A cache that grows would add its copies to the count.
        model = gp.hf.load(
            config, quantize=MODELS[name][1], device="meta", cache_tokens=8192, **options
        )
        cache = gp.hf.PagedCache()
        model(tokens(1, 4000), past_key_values=cache)
        launched.clear()
        with TorchLaunches() as torch_launches:
            model(tokens(1, num_new), past_key_values=cache)
        steps.append(Counter([binary.kernel.name for binary in launched] + torch_launches.names))
    return steps[1] - steps[0]


@pytest.mark.parametrize("card", ["rtx5090", "h100"])
@pytest.mark.parametrize(("name", "decode", "prefill"), [("llama", 7, 9), ("qwen3-moe", 7, 11)])
def test_a_block_takes_few_launches(name, decode, prefill, card, tmp_path, launched):
    with gp.offline(card):
        one_token = launches_per_block(name, tmp_path, launched)
        many_tokens = launches_per_block(name, tmp_path, launched, num_new=512)
    assert one_token.total() == decode, one_token
    assert many_tokens.total() == prefill, many_tokens


def test_without_fusing_the_same_count_sees_torchs_launches(tmp_path, launched):
    with gp.offline("sm120"):
        block = launches_per_block("llama", tmp_path, launched, fuse=False)
    assert block.total() > 40


def run_every_size(model):
    """Prefill, decode and speculative steps on both sides of every power of two, up to 8192."""
    sizes = {2**power + step for power in range(14) for step in (-1, 0, 1)} - {0, 8193}
    for size in sorted(sizes):
        model(tokens(1, size), logits_to_keep=1)
        if size <= 256:
            cache = gp.hf.PagedCache()
            for count in 1, 30, 1, 4:
                model(tokens(size, count), past_key_values=cache, logits_to_keep=1)
    cache = gp.hf.PagedCache()
    for count in 8192, 8192, 8192, 8000, 1, 3, 20:
        model(tokens(1, count), past_key_values=cache, logits_to_keep=1)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("target", "card", "activations"),
    [
        ("sm120", "rtx5080", "auto"),
        pytest.param("sm120", "rtx5090", "quantized", marks=pytest.mark.full),
        pytest.param("sm90", "h100", "auto", marks=pytest.mark.full),
        pytest.param("sm90", "h100", "quantized", marks=pytest.mark.full),
    ],
)
def test_the_config_lists_all_that_the_model_launches(
    name, target, card, activations, tmp_path, launched
):
    folder = save_config(tmp_path, name, num_blocks=2)
    settings = {"quantize": MODELS[name][1], "activations": activations}
    report = gp.warm_up(folder, target=target, dry_run=True, **settings)
    listed = {binary for unit in report.units for binary in unit.binaries}
    with gp.offline(card):
        model = gp.hf.load(folder, device="meta", **settings)
        # The second block runs unfused, so the layers' own binaries are launched too.
        model.model.layers[1].register_forward_hook(lambda *_: None)
        run_every_size(model)
    assert {"add_norm", "write_kv"} <= {binary.kernel.name for binary in launched}
    assert {binary.name for binary in launched} <= listed


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_nothing_compiles_after_a_warmup_from_the_config(name, target, tmp_path, monkeypatch):
    monkeypatch.setattr("glowplug.jit.compiler._builds", {})
    folder, quantize = save_config(tmp_path, name, num_blocks=2), MODELS[name][1]
    gp.warm_up(folder, target=target, quantize=quantize)
    # A card that no other test has loaded binaries for.
    card = gp.Target.parse(target)
    with gp.offline(gp.Target(name, card.arch, 101, card.shared_bytes)), gp.freeze():
        model = gp.hf.load(folder, quantize=quantize, device="meta")
        run_every_size(model)
        assert len(model.glowplug_report.fused) == 2


@pytest.mark.parametrize("target", ["sm90", "sm120", "sm121"])
def test_qwen3_30b_needs_at_most_32_binaries(target):
    report = gp.warm_up("qwen3-30b-a3b-fp8", target=target, dry_run=True)
    assert any(unit.name.startswith("fused") for unit in report.units)
    assert report.binaries <= 32
