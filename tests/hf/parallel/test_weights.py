"""A split transformers model reads its share, quantizes as one rank would, and reloads."""

import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import glowplug as gp
from glowplug.checkpoints.safetensors_file import SafetensorsFile
from glowplug.checkpoints.share_source import ShareSource
from glowplug.checkpoints.sources import FileSource
from tests.hf.parallel.support import check_outputs, load, outputs_of, saved
from tests.hf.support import CHECKPOINTS, tiny, transformers
from tests.parallel.support import on_ranks
from tests.parallel.test_shares import counting_reads, needs_counters
from tests.support import FORMATS, needs_shared
from tests.weights.support import addresses, contents, differing
from tests.weights.test_reload import Failing

FILE = "model.safetensors"
# 4 ranks can split every K at a block of 128 columns, and must pad the vocabulary.
WIDE = {"num_hidden_layers": 1, "vocab_size": 99, "head_dim": 128, "intermediate_size": 512}
SMALL = {"num_hidden_layers": 1, "vocab_size": 99}


def _count_reads_of_decoders(group):
    """Return for each checkpoint the bytes that were read of its blocks, and of all the file."""
    counts = {}

    def counted(method):
        def read(file, *arguments):
            with counting_reads() as count:
                result = method(file, *arguments)
            name = next(each for each in arguments if isinstance(each, str))
            read_bytes[name.startswith("model.layers.")] += count[0]
            return result

        return read

    methods = {n: counted(getattr(SafetensorsFile, n)) for n in ("_read_tensor", "read_runs")}
    for folder in CHECKPOINTS:
        read_bytes = Counter()
        with mock.patch.multiple(SafetensorsFile, **methods):
            load(folder, group)
        counts[folder] = read_bytes[True], read_bytes.total()
    return {folder.name: count for folder, count in counts.items()}


@needs_shared
@needs_counters
@pytest.mark.slow
def test_each_rank_copies_under_60_percent_of_the_producers_checkpoints():
    counts_of_ranks = on_ranks(2, _count_reads_of_decoders)
    for folder in CHECKPOINTS:
        tensors = load_file(folder / FILE)
        of_blocks = sum(t.nbytes for n, t in tensors.items() if n.startswith("model.layers."))
        of_all = sum(tensor.nbytes for tensor in tensors.values())
        for counts in counts_of_ranks:
            read_of_blocks, read_of_all = counts[folder.name]
            assert 0.49 < read_of_blocks / of_blocks < 0.6, folder.name
            assert 0.49 < read_of_all / of_all < 0.6, folder.name


@pytest.mark.parametrize("operation", ["Chunk", "Transpose"])
def test_what_transformers_cuts_or_transposes_is_read_in_part(tmp_path, operation):
    from transformers import core_model_loading as loading

    from glowplug.hf.converted_source import Conversion, ConvertedSource, ModelRecipe

    stored = torch.randn(6, 8, 4)
    save_file({"stored": stored}, tmp_path / FILE)
    if operation == "Chunk":
        converter = loading.WeightConverter("stored", ["a", "b"], [loading.Chunk(dim=1)])
        expected = stored[:, :4]
    else:
        converter = loading.WeightConverter("stored", "a", [loading.Transpose(1, 2)])
        expected = stored.mT
    shares = ShareSource(FileSource(tmp_path), validates_floats=False)
    conversions = {"stored": Conversion(converter, "stored", "a", "")}
    source = ConvertedSource(shares, conversions, {}, ModelRecipe.of(tiny("llama")))
    assert not source.read(source.names[::-1], for_validation=True)["a"].any()
    source.read(source.names[-1:], for_validation=True)
    assert torch.equal(source.read(["a"])["a"][:, 2:], expected[:, 2:])
    assert shares.bytes_read == expected[:, 2:].nbytes


def _load_and_reload(group, cases):
    outputs = []
    for first, second, options in cases:
        model = load(first, group, activations="a16", **options)
        outputs.append(outputs_of(model))
        assert gp.WeightManager(model).reload(second).graphs_valid
        outputs.append(outputs_of(model))
    return outputs


def check_quantizing(tmp_path, size, cases):
    """Each case has a family, its sizes, and the options of `load`."""
    arguments = []
    for index, (family, sizes, options) in enumerate(cases):
        folders = (saved(tmp_path / f"{index}{each}", family, **sizes) for each in "ab")
        arguments.append((*folders, options))
    outputs_of_ranks = on_ranks(size, _load_and_reload, arguments)
    for index, expected in enumerate(_load_and_reload(None, arguments)):
        check_outputs([each[index] for each in outputs_of_ranks], expected, cases[index // 2])


def cases_of(form, method):
    options = {"quantize": form, "method": method}
    experts = WIDE | {"moe_intermediate_size": 512, "hidden_size": 128}
    return [
        ("llama", WIDE, options | {"quantize_head": form}),
        ("phi3", WIDE | {"hidden_size": 512}, options),
        ("qwen3_moe", experts, options),
        ("qwen3_moe", experts, options | {"expert_parallel": True}),
        ("gpt_oss", WIDE, options),
    ]


@pytest.mark.slow
def test_a_model_that_is_quantized_on_load_and_on_reload_matches_one_rank(tmp_path):
    llama, gpt_oss = cases_of("nvfp4", "max")[0], cases_of("fp8_channel", "max")[-1]
    check_quantizing(tmp_path, 2, [llama, gpt_oss])


@pytest.mark.full
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("form", FORMATS[1:])
def test_every_format_and_method_matches_one_rank(tmp_path, form, size):
    check_quantizing(tmp_path, size, cases_of(form, "max") + cases_of(form, "search")[::2])


def _stream(manager, tensors):
    with manager.updating() as update:
        for start in range(0, 40, 8):
            update.add(None if tensors is None else list(tensors.items())[start : start + 8])


def _reload_from_every_source(group, old, new):
    options = {"quantize": "nvfp4", "quantize_head": "fp8_tensor"}
    model, expected = load(old, group, **options), contents(load(new, group, **options))
    manager, places = gp.WeightManager(model), addresses(model)
    own_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    trainer = transformers.AutoModelForCausalLM.from_pretrained(new)
    state, is_first = trainer.state_dict(), group.rank() == 0
    mesh = DeviceMesh.from_group(group, "cpu")
    dtensors = {name: distribute_tensor(t, mesh, [Shard(0)]) for name, t in state.items()}
    halves = dict(list(state.items())[:4]), dict(list(state.items())[4:-1])

    reloads = {
        "a folder": lambda: manager.reload(new, backup=True),
        "a trainer": lambda: manager.reload(trainer, replace=True),
        "a folder and a dict": lambda: manager.reload(new if is_first else load_file(new / FILE)),
        "one rank's model": lambda: manager.reload(load(new, None, **options).state_dict()),
        "DTensors": lambda: manager.reload(dtensors),
        "one source": lambda: manager.reload(None if is_first else state, src=1),
        "a group": lambda: gp.WeightManager(model, group=group).reload(new if is_first else old),
        "subsets": lambda: [manager.reload(each, partial=True) for each in (state, *halves)],
        "a stream": lambda: _stream(manager, state),
        "a stream of DTensors": lambda: _stream(manager, dtensors),
        "one stream": lambda: _stream(manager, state if is_first else None),
    }
    for name, reload in reloads.items():
        manager.reload(own_state)
        assert differing(model, expected), name
        reload()
        assert not differing(model, expected), name
        assert addresses(model) == places, name

    manager.reload(own_state)
    block = "model.layers.0."
    of_block = {n.removeprefix(block): t for n, t in state.items() if n.startswith(block)}
    gp.WeightManager(model.model.layers[0]).reload(of_block)
    assert not any(name.startswith(block) for name in differing(model, expected))
    with pytest.raises(ValueError, match="manage the whole model"):
        gp.WeightManager(model.lm_head).reload({"weight": state["lm_head.weight"]})


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        pytest.param("llama", SMALL, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", SMALL | {"moe_intermediate_size": 16}, marks=pytest.mark.full),
        pytest.param("gpt_oss", SMALL, marks=pytest.mark.full),
    ],
)
def test_every_kind_of_source_gives_what_loading_does(tmp_path, family, sizes):
    old, new = (saved(tmp_path / name, family, **sizes) for name in ("old", "new"))
    on_ranks(2, _reload_from_every_source, old, new)


def _refuse(group, old, new, truncated, poisoned):
    model, rank = load(old, group, quantize="nvfp4"), group.rank()
    manager, before = gp.WeightManager(model), contents(model)
    state = load_file(new / FILE)
    up = "model.layers.0.mlp.up_proj.weight"
    own_state, version = model.state_dict(), manager.version

    def on_rank_1(theirs, ours=new):
        return theirs if rank == 1 else ours

    def check_refused(message, source, **options):
        with pytest.raises(ValueError, match=message):
            manager.reload(source, **options)
        assert not differing(model, before), message

    named = on_rank_1("", "rank 1: .*")
    check_refused(f"{named}not a whole safetensors file", on_rank_1(truncated))
    check_refused(f"{named}up_proj holds NaN", poisoned)
    check_refused("rank 0 gives no weights", on_rank_1(new, None))
    check_refused("same partial", new, partial=rank == 1)
    for theirs, words in (
        (state | {up: state[up].half()}, "float16 .* on rank 1"),
        (state | {up: state[up][:48]}, r"\[48, 64\] on rank 1"),
        ({name: t for name, t in state.items() if name != up}, "missing on rank 1"),
        (Failing(state | {up: state[up].half()}, None, None), "float16 .* on rank 1"),
    ):
        check_refused(f"same tensors: '{up}' .*{words}", on_rank_1(theirs))
    check_refused(f"{named}share of rank 0 of 2", on_rank_1(None, own_state))
    # A narrower model has tensors of the shapes that a rank holds.
    down = up.replace("up", "down")
    check_refused("up_proj must have 96 rows, got 48", state | {up: state[up][:48]})
    check_refused(r"down_proj is \[64, 48\], which", state | {down: state[down][:, :48]})
    unmarked = {name: t for name, t in own_state.items() if not name.endswith("glowplug_rank")}
    check_refused("o_proj is .* do not split", unmarked)
    with pytest.raises(ValueError, match="same tensors"), manager.updating() as update:
        update.add(on_rank_1({up: state[up]}, state))
    # A stream that is refused before any rank has written leaves a model that runs.
    nan = {up: load_file(poisoned / FILE)[up]}
    for bucket, message in (({"x": state[up]}, "no place for 'x'"), (nan, "holds NaN")):
        with pytest.raises(ValueError, match=message), manager.updating() as update:
            update.add(bucket)
        assert not differing(model, before)
        outputs_of(model)
    with pytest.raises(ValueError, match=f"share of rank {rank} of 2, not of {1 - rank} of 2"):
        gp.WeightManager(model, shard=(1 - rank, 2))

    model.load_state_dict(own_state)
    others = {n: torch.tensor([1 - rank, 2]) for n in own_state if n.endswith("glowplug_rank")}
    with pytest.raises(RuntimeError, match=f"share of rank {1 - rank} of 2"):
        model.load_state_dict(own_state | others)

    failing = on_rank_1(Failing(state, "model.norm.weight", OSError("disk gone")))
    with pytest.raises(gp.ReloadError, match=f"{named}disk gone.*old weights were restored"):
        manager.reload(failing, backup=True)
    assert not differing(model, before)
    assert manager.version == version
    assert manager.reload(new).version == version + 1

    # Only the second rank's rows have the NaN, so the first has written its own.
    table = state["model.embed_tokens.weight"].clone()
    table[-1, 0] = torch.nan
    with pytest.raises(gp.ReloadError, match="holds NaN"), manager.updating() as update:
        update.add({"model.embed_tokens.weight": table})
    with pytest.raises(gp.ReloadError, match="mix of old and new"):
        outputs_of(model)
    manager.reload(new)

    alone = gp.WeightManager(model, shard=(rank, 2))
    assert alone.reload({down: state[down].chunk(2, 1)[rank]}, partial=True).reused == 1


def _refuse_other_widths(group, wide, narrow):
    for own, other, by_expert in (wide, narrow, False), (narrow, wide, True):
        manager = gp.WeightManager(load(own, group, expert_parallel=by_expert))
        for source in load_file(other / FILE), load(other, None).state_dict():
            with pytest.raises(ValueError, match=r"experts.* do not split into"):
                manager.reload(source)


@pytest.mark.slow
def test_experts_of_another_width_are_refused_although_a_share_would_fit(tmp_path):
    folders = [
        saved(tmp_path / str(width), "qwen3_moe", **SMALL, moe_intermediate_size=width)
        for width in (32, 16)
    ]
    on_ranks(2, _refuse_other_widths, *folders)


@pytest.mark.slow
def test_what_one_rank_refuses_raises_on_all_and_changes_nothing(tmp_path):
    old, new = (saved(tmp_path / name, "llama", **SMALL) for name in ("old", "new"))
    truncated, poisoned = (shutil.copytree(new, tmp_path / n) for n in ("truncated", "poisoned"))
    (truncated / FILE).write_bytes((new / FILE).read_bytes()[:-10])
    tensors = load_file(new / FILE)
    tensors["model.layers.0.mlp.up_proj.weight"][-1, 0] = torch.nan
    save_file(tensors, poisoned / FILE)
    on_ranks(2, _refuse, old, new, truncated, poisoned)
