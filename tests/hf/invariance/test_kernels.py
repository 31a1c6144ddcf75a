"""A token's logits have the same bits in any batch with the flag, and do not without it."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from tests.hf.invariance.support import logits_by_way, logits_of, ways_that_differ
from tests.hf.support import error, padded, tiny
from tests.invariance import exact_tiles  # noqa: F401

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.usefixtures("exact_tiles"),
    pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning"),
]

TARGETS = ("sm90", "sm120")
# The batch has 47 tokens, so it takes taller tiles than the sequence alone, and quantizes.
LENGTH, OTHERS = 9, (34, 4)
# A model type, changes to its config, and arguments of `convert`. An MLP of 1024 has fixed splits.
MODELS = {
    "dense": ("qwen3", {"intermediate_size": 1024}, {"quantize": "fp8_block"}),
    "moe": ("qwen3_moe", {}, {"quantize": "nvfp4"}),
    "dense, unfused": ("llama", {}, {"quantize": "fp8_channel", "fuse": False}),
    "moe, unfused": ("mixtral", {}, {"quantize": "fp8_block", "fuse": False}),
    "sinks, fp8 cache": ("gpt_oss", {}, {"quantize": "mxfp4", "kv_dtype": "fp8"}),
    "ignored layer": (
        "gemma2",
        {},
        {"quantize": "fp8_block", "quantize_head": "fp8_channel", "ignore": "*.0.mlp.down_proj"},
    ),
    "shared expert": (
        "qwen2_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
        },
        {"quantize": "fp8_block"},
    ),
    "layer norms": ("cohere", {}, {"quantize": "fp8_block"}),
}


def stock_and_converted(name, device, **options):
    model_type, changes, arguments = MODELS[name]
    stock = tiny(model_type, **changes)
    model = copy.deepcopy(stock).bfloat16()
    options |= {"device": device, "backend": "triton", "page_size": 16}
    return stock, gp.hf.convert(model, **arguments | options)


class TorchSums(TorchDispatchMode):
    """Lists torch's own products and sums. On a CPU their bits may agree by luck."""

    NAMES = ("mm", "addmm", "bmm", "sum", "mean", "_softmax", "native_layer_norm", "topk")

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in self.NAMES and args[0].is_floating_point():
            self.found.add(name)
        return function(*args, **kwargs or {})


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_have_the_same_bits_in_any_batch(device, name):
    _, model = stock_and_converted(name, device, batch_invariant=True)
    assert ways_that_differ(logits_by_way(model, LENGTH, OTHERS)) == []


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_without_the_flag_they_differ(device, name):
    _, model = stock_and_converted(name, device)
    assert ways_that_differ(logits_by_way(model, LENGTH, OTHERS))


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_one_block_in_prefill_and_decode(device, batch_invariant):
    stock = tiny("qwen3_moe", num_hidden_layers=1, num_key_value_heads=1).bfloat16()
    options = {"device": device, "backend": "triton", "batch_invariant": batch_invariant}
    model = gp.hf.convert(stock, quantize="fp8_block", **options)
    ids, mask = padded(15, 3).values()
    by_way = {
        "in a batch": logits_of(model, ids, mask, [15]),
        "alone": logits_of(model, ids[1:, -3:], mask[1:, -3:], [2, 1]),
    }
    assert ways_that_differ(by_way) == ([] if batch_invariant else ["alone"])


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_logits_are_right_and_torch_adds_nothing(device, name):
    unquantized = {"quantize": None, "quantize_head": None, "kv_dtype": None}
    stock, model = stock_and_converted(name, device, batch_invariant=True, **unquantized)
    ids = torch.randint(2, 96, (2, 6))
    with TorchSums() as sums:
        logits = model(ids.to(device), logits_to_keep=4).logits
    assert sums.found == set()
    assert error(logits, stock(ids).logits[:, -4:]) < 0.05
    with TorchSums() as sums:
        stock(ids)
    assert sums.found


@pytest.mark.full
def test_a_lora_adapter_is_invariant_too(device):
    peft = pytest.importorskip("peft")
    _, model = stock_and_converted("dense, unfused", device, batch_invariant=True, fuse=True)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    # This wraps the layers of `model` in place, with adapters in float32.
    peft.get_peft_model(model, config).eval()
    with torch.no_grad(), TorchSums() as sums:
        by_way = logits_by_way(model, LENGTH, OTHERS)
    assert sums.found == set()
    assert ways_that_differ(by_way) == []
