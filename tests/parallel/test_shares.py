"""A rank's share has the bits of its slice of one rank's model, and it reads little else."""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import glowplug as gp
from glowplug.checkpoints.safetensors_file import SafetensorsFile
from glowplug.formats.quantizer import empty_weight
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.shards import RowSplit
from tests.parallel.support import interpret, on_ranks
from tests.support import ALL_FORMATS, BF16, INTERPRETING, uneven
from tests.weights.support import addresses, export

META = torch.device("meta")
HIDDEN, WIDTH, EXPERTS, VOCABULARY = 128, 256, 4, 301
# A rank's half of each cuts a block of 128 rows.
QKV = (320, 192, 192)
_COUNTERS = Path("/proc/thread-self/io")
# One format for each kind of scale that depends on the weights of other ranks.
SCALES_ACROSS_SHARES = ("fp8_tensor", "fp8_channel", "fp8_block")
PRODUCTS = ("gate", "up", "down")


@contextmanager
def counting_reads():
    """Yield a list that gets the bytes which the operating system has handed to this thread."""

    def so_far():
        text = _COUNTERS.read_text()
        return int(text.split()[1]), len(text)

    counted, (before, own_bytes) = [], so_far()
    yield counted
    counted.append(so_far()[0] - before - own_bytes)


needs_counters = pytest.mark.skipif(
    not _COUNTERS.exists(), reason="the system does not count reads"
)


def dense_checkpoint(seed):
    """Each way in which a checkpoint stores matrices, and in which ranks split them."""
    torch.manual_seed(seed)
    shapes = {
        f"apart.{part}_proj.weight": (rows, HIDDEN) for part, rows in zip("qkv", QKV, strict=True)
    }
    shapes |= {"joined.qkv_proj.weight": (sum(QKV), HIDDEN), "head.weight": (VOCABULARY, HIDDEN)}
    shapes |= {"o_proj.weight": (200, 2 * WIDTH)}
    for split in ("by_width", "by_expert"):
        for expert in range(EXPERTS):
            for role in PRODUCTS:
                size = (HIDDEN, WIDTH) if role == "down" else (WIDTH, HIDDEN)
                shapes[f"{split}.single.{expert}.{role}_proj.weight"] = size
        shapes[f"{split}.stacked.gate_up_proj"] = (EXPERTS, 2 * WIDTH, HIDDEN)
        shapes[f"{split}.stacked.down_proj"] = (EXPERTS, HIDDEN, WIDTH)
        shapes[f"{split}.gpt_oss.gate_up_proj"] = (EXPERTS, HIDDEN, 2 * WIDTH)
        shapes[f"{split}.gpt_oss.down_proj"] = (EXPERTS, WIDTH, HIDDEN)
    return {name: uneven(*shape, dtype=BF16) for name, shape in shapes.items()}


@dataclass(frozen=True)
class Builder:
    """Builds the model for `dense_checkpoint` on the meta device: whole, or one of two halves."""

    form: str
    method: str = "max"
    backend: str = "torch"

    def weight(self, *shape):
        return empty_weight(self.form, shape, BF16, META, method=self.method)

    def linear(self, whole_parts, size):
        own_parts = tuple(-(-rows // size) for rows in whole_parts)
        layer = gp.Linear(self.weight(sum(own_parts), HIDDEN), backend=self.backend)
        if size > 1:
            layer.glowplug_row_split = RowSplit(whole_parts, own_parts, (size,) * len(own_parts))
        return layer

    def experts(self, count, width, **options):
        up, down = self.weight(count, width, HIDDEN), self.weight(count, HIDDEN, width)
        options |= {"top_k": 2, "backend": self.backend}
        return nn.ModuleDict(
            {
                "single": gp.MoE(up, up, down, **options),
                "stacked": gp.MoE(up, up, down, **options),
                "gpt_oss": gp.MoE(up, up, down, act_fn="swigluoai", **options),
            }
        )

    def model(self, rank=0, size=1, group=None):
        expert_map = [e // size if e % size == rank else -1 for e in range(EXPERTS)]
        model = nn.ModuleDict(
            {
                "apart": nn.ModuleDict({"qkv_proj": self.linear(QKV, size)}),
                "joined": nn.ModuleDict({"qkv_proj": self.linear(QKV, size)}),
                "head": self.linear((VOCABULARY,), size),
                "o_proj": gp.Linear(self.weight(200, 2 * WIDTH // size), backend=self.backend),
                "by_width": self.experts(EXPERTS, WIDTH // size),
                "by_expert": self.experts(EXPERTS // size, WIDTH, expert_map=expert_map),
            }
        )
        if group is not None:
            model.o_proj.sum_over = Exchange.of(group)
        return model


def weights_of(model):
    return {
        f"{path}.{role}": weight.dequantize().cpu()
        for path, layer in model.named_modules()
        if isinstance(layer, gp.Linear | gp.MoE)
        for role, weight in layer.unpack().items()
    }


def half_of(name, whole, rank):
    if "qkv_proj" in name:
        return torch.cat([part.chunk(2)[rank] for part in whole.split(QKV)])
    if name.startswith("head"):
        return torch.cat([whole, whole[:1] * 0]).chunk(2)[rank]
    if name.startswith("by_expert"):
        return whole[rank::2]
    return whole.chunk(2, dim=-1 if name.startswith("o_proj") or "down" in name else -2)[rank]


def on_one_rank(builder, source):
    model = builder.model()
    gp.WeightManager(model).load(source, "cpu")
    return weights_of(model)


def assert_holds_half(model, whole_weights, rank, case):
    own = weights_of(model)
    differing = [n for n, w in whole_weights.items() if not own[n].equal(half_of(n, w, rank))]
    assert not differing, (case, differing)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shares")
    paths = [folder / f"{seed}.safetensors" for seed in range(2)]
    for seed, path in enumerate(paths):
        save_file(dense_checkpoint(seed), path)
    return paths


@pytest.mark.parametrize(
    ("form", "method"),
    [
        *((form, "max") for form in ALL_FORMATS),
        *(
            pytest.param(form, "search", marks=pytest.mark.slow)
            for form in SCALES_ACROSS_SHARES[1:]
        ),
        *(pytest.param(form, "search", marks=pytest.mark.full) for form in ("mxfp4", "nvfp4")),
    ],
)
def test_a_rank_alone_finds_the_scales_of_the_whole(files, form, method):
    builder = Builder(form, method)
    expected = on_one_rank(builder, files[0])
    for rank, source in enumerate([dense_checkpoint(0), files[0]]):
        model = builder.model(rank, 2)
        gp.WeightManager(model, shard=(rank, 2)).load(source, "cpu")
        assert_holds_half(model, expected, rank, "load")


def _load_and_reload(group, files, builders):
    rank, fractions = group.rank(), {}
    for builder in builders:
        expected = [on_one_rank(builder, file) for file in files]
        model = builder.model(rank, 2, group)
        manager = gp.WeightManager(model)
        with counting_reads() as counted:
            report = manager.load(files[0], "cpu")
        assert_holds_half(model, expected[0], rank, builder)
        assert report.bytes == pytest.approx(counted[0], rel=0.02)
        fractions[builder.form, builder.method] = counted[0] / files[0].stat().st_size

        places = addresses(model)
        manager.reload(dense_checkpoint(1))
        assert_holds_half(model, expected[1], rank, builder)
        manager.reload(files[0] if rank == 0 else None)
        assert_holds_half(model, expected[0], rank, builder)
        assert addresses(model) == places
    return fractions


@needs_counters
@pytest.mark.parametrize(
    ("forms", "method"),
    [
        pytest.param(SCALES_ACROSS_SHARES, "max", marks=pytest.mark.slow),
        pytest.param(ALL_FORMATS, "max", marks=pytest.mark.full),
        pytest.param(ALL_FORMATS, "search", marks=pytest.mark.full),
    ],
)
def test_ranks_that_quantize_read_their_shares_and_find_the_same_scales(files, forms, method):
    for fractions in on_ranks(2, _load_and_reload, files, [Builder(f, method) for f in forms]):
        # That search needs whole rows.
        fractions.pop(("fp8_channel", "search"), None)
        assert max(fractions.values()) < 0.6


@needs_counters
@pytest.mark.parametrize("form", ALL_FORMATS[1:])
def test_a_rank_reads_its_share_of_a_quantized_checkpoint(tmp_path, form):
    tensors = {}
    for name, dense in dense_checkpoint(0).items():
        is_gpt_oss = "gpt_oss" in name
        weight = gp.quantize(dense.mT.contiguous() if is_gpt_oss else dense, form)
        if is_gpt_oss and form == "mxfp4":
            tensors[f"{name}_blocks"] = weight.values.unflatten(-1, (-1, 16))
            tensors[f"{name}_scales"] = weight.scales
        else:
            tensors |= export(name.removesuffix(".weight"), weight)
    file = tmp_path / "model.safetensors"
    save_file(tensors, file)

    builder = Builder(form)
    expected = on_one_rank(builder, file)
    for rank in range(2):
        # As in a transformers model, the layers may learn their format from the checkpoint.
        model = (builder if rank == 0 else Builder("bf16")).model(rank, 2)
        with counting_reads() as counted:
            gp.WeightManager(model, shard=(rank, 2)).load(file, "cpu")
        assert_holds_half(model, expected, rank, "load")
        assert counted[0] < 0.6 * file.stat().st_size


def test_a_rank_holds_one_layer_of_the_files_at_a_time(tmp_path, monkeypatch):
    dense = uneven(256, 128, dtype=BF16)
    save_file({f"{i}.weight": dense.clone() for i in range(6)}, tmp_path / "model.safetensors")
    read_runs, alive, held = SafetensorsFile.read_runs, [], []

    def read_and_count(*arguments):
        data = read_runs(*arguments)
        alive.append(weakref.ref(data))
        held.append(sum(each().nbytes for each in alive if each() is not None))
        return data

    monkeypatch.setattr(SafetensorsFile, "read_runs", read_and_count)
    model = nn.ModuleList(gp.Linear(gp.quantize(dense[:, :64], "mxfp4")) for _ in range(6))
    report = gp.WeightManager(model, shard=(1, 2)).reload(tmp_path)
    assert max(held) == dense.nbytes // 2
    assert report.bytes == 6 * dense.nbytes // 2


def test_a_rank_checks_the_scales_that_it_reads(tmp_path):
    tensors = export("w", gp.quantize(uneven(8, 64), "nvfp4"))
    tensors["w.weight_scale"][5, 3] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    model = nn.ModuleDict({"w": gp.Linear(gp.quantize(uneven(8, 32), "nvfp4"))})
    with pytest.raises(ValueError, match=r"w.weight_scale: scales must be finite"):
        gp.WeightManager(model, shard=(1, 2)).reload(tmp_path)


def test_a_tied_tensor_must_be_the_same_under_both_names(tmp_path):
    table = torch.randn(8, 4)
    save_file({"a.weight": table, "b.weight": table + 1}, tmp_path / "model.safetensors")
    model = nn.ModuleDict({"a": nn.Embedding(4, 4), "b": nn.Linear(4, 4, bias=False)})
    model.b.weight = model.a.weight
    with pytest.raises(ValueError, match="differ, but are one tensor"):
        gp.WeightManager(model, shard=(1, 2)).reload(tmp_path)


def test_a_share_within_one_block_takes_its_scale():
    dense = uneven(256, 128)
    expected = gp.quantize(dense, "fp8_block").dequantize()
    for rank in range(4):
        layer = gp.Linear(gp.quantize(torch.ones(64, 128), "fp8_block"))
        gp.WeightManager(layer, shard=(rank, 4)).reload({"weight": dense})
        assert torch.equal(layer.unpack()["weight"].dequantize(), expected.chunk(4)[rank])


def _reload_by_kernel(group, form, method):
    from glowplug.jit.runtime import runtime_for

    interpret()
    rank, builder = group.rank(), Builder(form, method, backend="triton")
    model = builder.model(rank, 2, group)
    # The interpreter is slow, and each of these has a path of its own.
    del model["joined"], model["by_expert"], model.by_width["single"], model.by_width["gpt_oss"]
    skipped = ["joined.*", "by_expert.*", "*.single.*", "*.gpt_oss.*"]
    manager = gp.WeightManager(model, ignore=skipped)
    manager.load(dense_checkpoint(0), "cpu")
    model.o_proj(torch.ones(1, WIDTH, dtype=BF16))

    runtime, launched = runtime_for(torch.device("cpu")), set()
    launch = runtime.launch
    runtime.launch = lambda binary, *rest: launched.add(binary) or launch(binary, *rest)
    manager.reload(dense_checkpoint(1))
    assert launched == set(model.o_proj.weight_quantizer().binaries) | set(
        model.head.weight_quantizer().binaries
    )
    whole = on_one_rank(Builder(form, method), dense_checkpoint(1))
    assert_holds_half(model, {name: whole[name] for name in weights_of(model)}, rank, builder)


@pytest.mark.kernel
@pytest.mark.skipif(not INTERPRETING, reason="these ranks run kernels in the interpreter")
@pytest.mark.parametrize(
    ("form", "method"),
    [
        pytest.param("fp8_block", "max", marks=pytest.mark.slow),
        pytest.param("fp8_block", "search", marks=pytest.mark.full),
        pytest.param("fp8_channel", "max", marks=pytest.mark.full),
        pytest.param("nvfp4", "max", marks=pytest.mark.full),
    ],
)
def test_the_kernel_finds_the_same_scales(form, method):
    on_ranks(2, _reload_by_kernel, form, method, timeout=500)
