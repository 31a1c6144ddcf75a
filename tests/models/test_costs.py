"""Bytes, memory and launches are held to published figures, and to models that are really built."""

import json
from collections import Counter

import pytest
import torch

import glowplug as gp
from glowplug.backends.base import Backend, Plan, Refusal
from glowplug.jit.runtime import Runtime, offline_runtime
from glowplug.models import read_model
from glowplug.models.launches import count_launches
from glowplug.models.memory import memory_needed, step_bytes
from glowplug.ops.limits import Limits
from glowplug.selection import registered_for_now
from tests.models.test_models import MOE
from tests.support import SHARED, needs_shared, triton_compiles

SM120 = gp.Target.parse("sm120")
TINY = MOE | {"num_hidden_layers": 2, "vocab_size": 200, "intermediate_size": 256}


def memory_of(model, limits=None):
    return memory_needed(model, limits or Limits(), offline_runtime(SM120), "auto")


@pytest.fixture
def folder_of(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


# The parameter counts of the published checkpoints. Gemma's head is tied.
@pytest.mark.parametrize(
    ("profile", "parameters"), [("llama-3.1-8b", 8_030_261_248), ("gemma-2-9b", 9_241_705_984)]
)
def test_an_unquantized_model_takes_two_bytes_a_parameter(profile, parameters):
    memory = memory_of(read_model(profile))
    assert memory.weights + memory.head + memory.embedding == 2 * parameters


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"quantize": "nvfp4"}, {"quantize": "fp8_block", "quantize_head": "fp8_channel"}],
    ids=["bf16", "nvfp4", "head"],
)
def test_memory_is_that_of_a_converted_models_tensors(folder_of, settings, tied):
    transformers = pytest.importorskip("transformers", reason="needs the dev extra")
    folder = folder_of(TINY | {"mlp_only_layers": [0], "tie_word_embeddings": tied})
    config = transformers.AutoConfig.from_pretrained(folder)
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    gp.hf.convert(network, **settings)
    tensors = {
        tensor.data_ptr(): tensor.nbytes
        for name, tensor in network.state_dict().items()
        if not name.endswith("glowplug_version")
    }
    memory = memory_of(read_model(folder, **settings))
    assert memory.weights + memory.head + memory.embedding == sum(tensors.values())


def test_a_step_reads_only_a_tokens_experts(folder_of):
    folder = folder_of(TINY)
    model = read_model(folder)
    one_expert = 3 * 256 * 512 * 2
    # In each of the two blocks, a token takes two of the four experts.
    assert memory_of(model).weights - step_bytes(model, 1).weights == 2 * 2 * one_expert
    # A rank holds two of them, and on average gets one of the token's.
    rank = read_model(folder, tp=2, expert_parallel=True)
    assert memory_of(rank).weights - step_bytes(rank, 1).weights == 2 * one_expert


def test_a_step_reads_the_head_and_not_the_embedding():
    read = step_bytes(read_model("llama-3.1-8b"), context=1000)
    assert read.weights + read.head == 2 * (8_030_261_248 - 128256 * 4096)
    assert read.total - read.weights - read.head == read.kv_cache == 1000 * 128 * 1024


def test_a_window_limits_what_is_read_and_what_generate_holds():
    # Half of its 24 blocks see 128 tokens. A token takes 2 * 8 * 64 bytes in each.
    model = read_model("gpt-oss-20b", kv_dtype="fp8", page_size=16)
    assert step_bytes(model, 1000).kv_cache == 12 * 1024 * (128 + 1000)
    memory = memory_of(model, Limits(max_tokens=160, max_seqs=3, max_seq_len=1000))
    assert (memory.kv_per_token, memory.kv_per_sequence) == (24 * 1024, 24 * 1024 * 1008)
    assert memory.kv_at_limits == 3 * memory.kv_per_sequence
    # A window lies in up to 9 pages, and a prefill takes its own on top.
    assert memory.kv_per_sequence_sliding == 12 * 1024 * (144 + 1008)
    assert memory.kv_at_limits_sliding == 3 * memory.kv_per_sequence_sliding + 12 * 1024 * 160


def test_a_cache_that_blocks_share_is_held_once_and_read_by_each(folder_of):
    config = {
        "model_type": "gemma4_text",
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 10,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "global_head_dim": 128,
    }
    model = read_model(folder_of(config))
    assert memory_of(model).kv_per_token == 2 * 2 * (64 + 128)
    assert step_bytes(model, 100).kv_cache == 2 * 2 * 2 * (10 * 64 + 100 * 128)


@needs_shared
def test_latents_and_recurrent_states_are_counted():
    limits = Limits(max_seqs=2, max_seq_len=1024)
    deepseek = read_model(SHARED / "configs/DeepSeek-V3", kv_dtype="bfloat16")
    assert memory_of(deepseek, limits).kv_per_token == 61 * (512 + 64) * 2
    assert step_bytes(deepseek, 100).kv_cache == 100 * 61 * (512 + 64) * 2

    # Of its 48 blocks, 12 have 2 KV heads of 256. The others have 32 states of 128 by 128 in
    # float32, each with the last 3 values of its q, k and v.
    hybrid = read_model(SHARED / "configs/Qwen3-Next-80B-A3B-Thinking")
    per_token, states = 12 * 2 * 2 * 256 * 2, 36 * 32 * (128 * 128 * 4 + 3 * 384 * 2)
    memory = memory_of(hybrid, limits)
    assert (memory.kv_per_token, memory.state_per_sequence) == (per_token, states)
    assert memory.kv_at_limits == memory.kv_at_limits_sliding == 2 * (1024 * per_token + states)
    assert step_bytes(hybrid, 100).kv_cache == 100 * per_token + states


def test_a_head_counts_once_among_layers_of_its_shape(folder_of):
    # The vocabulary is as large as q, so the two have equal specs.
    memory = memory_of(read_model(folder_of(TINY | {"vocab_size": 1024})))
    assert memory.head == memory.embedding == 1024 * 512 * 2
    assert memory.weights == memory_of(read_model(folder_of(TINY))).weights


def test_scratch_is_what_warmup_reports():
    model = read_model("qwen3-30b-a3b-fp8")
    report = gp.warm_up(model, target="sm120", max_tokens=512, dry_run=True)
    assert memory_of(model, Limits(max_tokens=512)).scratch == report.scratch_bytes > 0


def test_the_layers_of_an_unfused_model_give_a_lower_bound():
    launches = count_launches(read_model("llama-3.1-8b", fuse=False), SM120, "auto", 4096)
    # Seven matmuls; the cache write, attention and its merge; and then the head.
    assert (launches.blocks, launches.at_least) == ((), 32 * (7 + 3) + 1)
    assert "between its layers" in launches.not_counted[-1]


@pytest.mark.parametrize("config", [TINY, TINY | {"model_type": "gemma2"}], ids=["moe", "dense"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_launches_are_those_of_a_loaded_model(folder_of, monkeypatch, config):
    pytest.importorskip("transformers", reason="needs the dev extra")
    folder = folder_of(config)
    settings = {"quantize": "fp8_block", "quantize_head": "fp8_block"}
    with triton_compiles() as compiles:
        launches = count_launches(read_model(folder, **settings), SM120, "triton", context=65)
    assert compiles == []

    seen = []
    monkeypatch.setattr(Runtime, "launch", lambda _, binary, *__: seen.append(binary.name))
    with gp.offline(SM120), torch.no_grad():
        network = gp.hf.load(folder, device="meta", backend="triton", **settings)
        cache = gp.hf.PagedCache()
        for tokens in 64, 1:
            seen.clear()
            network(torch.zeros(1, tokens, dtype=torch.long, device="meta"), past_key_values=cache)
    assert launches.at_least == len(seen)
    in_blocks = Counter()
    for block in launches.blocks:
        in_blocks.update(block.kernels * block.group.count)
    assert Counter() < in_blocks < Counter(name.partition("[")[0] for name in seen)


def test_torchs_operators_count_as_launches_of_a_block():
    (block,) = count_launches(read_model("llama-3.1-8b"), SM120, "auto", 4096).blocks
    assert sum(name.startswith("torch ") for name in block.kernels) == 7


class Unrunnable(Plan):
    def run(self, buffers, x):
        raise AssertionError("a plugin's kernel was called")


class Plugin(Backend):
    def plan(self, spec, runtime):
        if spec.op != "gemm":
            raise Refusal("only GEMM")
        return Unrunnable(spec, runtime)


def test_a_plugins_kernels_are_neither_run_nor_counted():
    with registered_for_now(Plugin()) as name:
        launches = count_launches(read_model("llama-3.1-8b"), SM120, (name, "triton"), 4096)
    assert (launches.blocks[0].kernels, launches.at_least) == (None, 0)
    assert f"whatever needs gemm on the {name} back end" in launches.not_counted
