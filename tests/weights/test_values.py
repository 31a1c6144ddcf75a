"""A reload refuses values that would poison a layer, and makes no copy of a weight to find them."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.layers.staging.peaks import matrix_peaks
from tests.support import BF16, FP16, uneven
from tests.weights.support import Checkpoint, Model, contents, differing

NAMES = {
    "attn.k_proj.weight": "attn.k_proj",
    "attn.v_proj.bias": "the bias of attn.v_proj",
    "experts.1.down_proj.weight": "experts.1.down_proj",
}


@pytest.mark.parametrize("form", ["bf16", "nvfp4"])
@pytest.mark.parametrize(
    ("name", "value"), list(zip(NAMES, [torch.nan, -torch.inf, torch.inf], strict=True))
)
def test_one_bad_value_is_refused_by_name(form, name, value):
    model, source = Model(Checkpoint(form)), Checkpoint(form).dense
    before = contents(model)
    source[name].view(-1)[77] = value
    with pytest.raises(ValueError, match=f"^{NAMES[name]} holds NaN or infinity"):
        gp.WeightManager(model).reload(source)
    assert not differing(model, before)


@pytest.mark.parametrize(("name", "shown"), [("weight_values", ""), ("bias", "the bias of ")])
def test_the_state_dict_of_a_bare_layer_is_named_too(name, shown):
    layer = gp.Linear(uneven(8, 32, dtype=BF16), torch.randn(8))
    state = layer.state_dict()
    state[name] = state[name] * torch.nan
    with pytest.raises(ValueError, match=f"^{shown}the layer holds NaN"):
        gp.WeightManager(layer).reload(state)


def half_layer(device="cpu"):
    weight, bias = uneven(8, 32, dtype=FP16), torch.randn(8, dtype=FP16)
    return nn.ModuleDict({"proj": gp.Linear(weight.to(device), bias.to(device), dtype=FP16)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["proj.weight", "proj.bias"])
def test_a_value_that_overflows_the_layers_dtype_is_refused(name, dtype):
    model = half_layer()
    source = {"proj.weight": uneven(8, 32, dtype=dtype), "proj.bias": torch.randn(8, dtype=dtype)}
    # This still rounds to the largest float16.
    source[name].view(-1)[3] = -65519
    gp.WeightManager(model).reload(source)
    assert min(buffer.min() for buffer in model.buffers()) == -65504

    before = contents(model)
    source[name].view(-1)[3] = -65520
    with pytest.raises(ValueError, match=r"proj holds a value of magnitude 65520, .* float16"):
        gp.WeightManager(model).reload(source)
    assert not differing(model, before)


def test_a_bias_that_masks_outputs_may_get_more_infinity():
    bias = torch.tensor([-torch.inf, 0, 0, 0], dtype=BF16)
    layer = gp.Linear(gp.quantize(uneven(4, 32), "fp8_block"), bias)
    manager = gp.WeightManager(layer)
    manager.reload(layer.state_dict())
    gp.sleep(layer, keep_weights=False)
    gp.wake(layer)
    manager.reload({"weight": uneven(4, 32), "bias": bias.flip(0)})
    assert torch.equal(layer.bias, bias.flip(0))
    with pytest.raises(ValueError, match="bias of weight holds NaN"):
        manager.reload({"bias": bias * 0}, partial=True)


def test_a_first_load_takes_unquantized_values_as_they_are():
    model = half_layer("meta")
    source = {"proj.weight": torch.full((8, 32), 1e6), "proj.bias": torch.full((8,), torch.nan)}
    gp.WeightManager(model).load(source, "cpu")
    assert model["proj"].bias.isnan().all()
    assert model["proj"].weight_values.isinf().all()


def test_autocast_to_another_dtype_than_the_sources():
    """On a CPU, it makes `cat` and `stack` refuse the other 16-bit dtype."""
    shared_block = gp.Linear(gp.quantize(uneven(16, 32), "fp8_block"), torch.randn(16))
    model = nn.ModuleDict({"norm": nn.RMSNorm(32, dtype=FP16), "gate_up_proj": shared_block})
    source = {"norm.weight": torch.randn(32, dtype=FP16)}
    for part in "gate_proj", "up_proj":
        source[f"{part}.weight"] = uneven(8, 32, dtype=FP16)
        source[f"{part}.bias"] = torch.randn(8, dtype=FP16)
    manager = gp.WeightManager(model)
    with torch.autocast("cpu", BF16):
        manager.reload(source)
        expected = contents(model)
        gp.sleep(model, keep_weights=False)
        gp.wake(model)
        with manager.updating() as update:
            update.add(source)
    assert not differing(model, expected)


def test_peaks_of_stacks_matrices_and_vectors():
    stack, matrix, vector = uneven(3, 5, 16, dtype=BF16), uneven(16, 7).T, -torch.rand(4).double()
    peaks = matrix_peaks([stack, matrix.to("meta"), matrix, vector])
    assert [each.tolist() for each in peaks] == [
        [each.abs().max().item() for each in stack],
        [0],
        [matrix.abs().max().item()],
        [vector.abs().max().item()],
    ]
    (repeated,) = matrix_peaks([stack[:1].expand(3, 5, 16)])
    assert repeated.tolist() == [peaks[0][0]] * 3


@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
def test_torch_neither_copies_a_weight_nor_packs_one(form):
    """Under `offline` the meta device takes a GPU's path, and launches only check arguments."""
    sizes = []

    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if not function.is_view and isinstance(result, torch.Tensor):
                sizes.append(result.numel())
            return result

    dense = torch.empty(512, 256, dtype=BF16, device="meta")
    with gp.offline("sm120"):
        manager = gp.WeightManager(gp.Linear(gp.quantize(dense, form)))
        with Results():
            manager.reload({"weight": dense})
    assert max(sizes, default=0) <= 1


@pytest.mark.parametrize("form", ["bf16", "nvfp4"])
def test_a_stand_in_is_checked_as_the_one_number_that_it_is(form):
    """Sharded trainers, groups and streams validate such tensors in place of whole matrices."""
    sizes = []

    class Reductions(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__ in ("amax", "amin", "aminmax"):
                sizes.append(args[0].numel())
            return function(*args, **(kwargs or {}))

    model = nn.Sequential(nn.Embedding(8, 32), gp.Linear(gp.quantize(uneven(8, 32), form)))
    for name in "0.weight", "1.weight":
        source = {name: torch.tensor(torch.nan).expand(8, 32)}
        with Reductions(), pytest.raises(ValueError, match="holds NaN"):
            gp.WeightManager(model).reload(source, partial=True)
    assert set(sizes) == {1}
