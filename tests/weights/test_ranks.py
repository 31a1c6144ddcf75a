from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import glowplug as gp
from tests.support import python, uneven, weight
from tests.weights.support import export


@pytest.mark.parametrize("program", ["ranks", "fsdp_ranks"])
def test_on_two_ranks(program, tmp_path):
    """`ranks.py` reloads a model that is split, and `fsdp_ranks.py` from a trainer that is."""
    if program == "fsdp_ranks":
        pytest.importorskip("peft")

    def run(rank):
        arguments = "-m", f"tests.weights.{program}", tmp_path / "store", rank
        return python(*arguments, check=False, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, range(2)))
    assert [r.returncode for r in results] == [0, 0], "\n".join(r.stderr for r in results)


def test_a_rank_can_take_its_shard_of_a_fused_matrix_alone():
    model, dense = nn.ModuleDict({"gate_up_proj": gp.Linear(uneven(8, 4))}), uneven(32, 4)
    gp.WeightManager(model, shard=(2, 4)).reload({"gate_up_proj.weight": dense})
    assert torch.equal(
        model.gate_up_proj.weight_values, dense[[8, 9, 10, 11, 24, 25, 26, 27]].bfloat16()
    )


def test_a_shard_may_not_cut_a_block_of_scales():
    model = nn.ModuleDict({"w": gp.Linear(weight("fp8_block", 8, 64))})
    with pytest.raises(ValueError, match="w: columns 64 to 128 cut fp8_block's blocks"):
        gp.WeightManager(model, shard=(1, 2)).reload(export("w", weight("fp8_block", 8, 128)))


def test_plain_linear_modules_are_split_by_the_same_rules():
    model = nn.ModuleDict({"o_proj": nn.Linear(2, 4), "gate_up_proj": nn.Linear(4, 2)})
    manager, whole = gp.WeightManager(model, shard=(1, 2)), nn.Linear(4, 4)
    manager.reload(whole.state_dict(prefix="o_proj."), partial=True)
    assert torch.equal(model.o_proj.weight, whole.weight[:, 2:])
    assert not model.o_proj.bias.any()
    with pytest.raises(ValueError, match="is fused"):
        manager.reload(whole.state_dict(prefix="gate_up_proj."), partial=True)
