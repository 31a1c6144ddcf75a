"""The cases of `glowplug check` for the fused block."""

import json

import pytest
import torch

from glowplug.backends.base import Refusal
from glowplug.backends.compiled import CompiledBackend
from glowplug.bench import block_check, workers
from glowplug.bench.block_check import DESIGNS, SIZES, BlockCase, BlockProblem
from glowplug.cli import run
from glowplug.decoder import DecoderBlock, unfused
from glowplug.decoder.planning import select_block
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.ops.limits import Limits

CPU = torch.device("cpu")
DENSE, DENSE_FP8, DENSE_QUANTIZED, DENSE_INT4, MOE, MOE_QUANTIZED = DESIGNS
ONE_TOKEN, DECODE_BATCH, PREFILL = SIZES
full = pytest.mark.full


@pytest.fixture
def check(monkeypatch, capsys):
    """Run the command on some of the blocks' cases. Return its status and its results."""
    # A worker process would not see a test's patches.
    monkeypatch.setattr(workers, "needs_own_process", lambda device: False)

    def check(designs, sizes, *options):
        monkeypatch.setattr(block_check, "DESIGNS", designs)
        monkeypatch.setattr(block_check, "SIZES", sizes)
        status = run(["check", "--op", "block", "--json", *options])
        return status, json.loads(capsys.readouterr().out)["results"]

    return check


def test_a_case_survives_the_trip_to_a_worker():
    case = BlockCase(MOE, torch.float16, PREFILL)
    assert BlockCase.from_dict(json.loads(json.dumps(case.to_dict()))) == case


def test_a_back_end_that_fuses_nothing_gets_no_case(check):
    assert check(DESIGNS, SIZES, "--backend", "torch") == (1, [])


@pytest.mark.parametrize("design", [DENSE_QUANTIZED, MOE], ids=str)
def test_a_block_that_runs_unfused_is_no_pass(design):
    problem = BlockProblem(BlockCase(design, torch.bfloat16, ONE_TOKEN), "torch", CPU)
    with pytest.raises(RuntimeError, match="did not run fused"):
        problem.check()


@full
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_other_last_bits_stay_within_the_tolerance(design, size, monkeypatch):
    """On a GPU the two runs add in other orders. Here they differ after every norm."""
    rms_norm = unfused.rms_norm

    def rounds_at_random(x, norm):
        result = rms_norm(x, norm)
        if norm is None:
            return result
        return (result * (1 + torch.randn(result.shape) * 2**-9)).to(result.dtype)

    monkeypatch.setattr(unfused, "rms_norm", rounds_at_random)
    monkeypatch.setattr(DecoderBlock, "why_unfused", lambda self: None)
    assert BlockProblem(BlockCase(design, torch.bfloat16, size), "torch", CPU).check() > 0


@pytest.mark.kernel
@pytest.mark.not_simulated
class TestOnKernels:
    @pytest.mark.full
    def test_one_token_folds_both_norms(self, check, device, launched):
        status, (result,) = check([MOE], [ONE_TOKEN], "--backend", "triton")
        assert (status, result["status"], result["size"]) == (0, "passed", "1x1@600")
        assert result["layer"] == "block moe fp8_block activations=a16 qk_norm"
        kernels = [binary.kernel.name for binary in launched]
        assert {"joined_gemm", "rope_attention", "route_tokens"} <= set(kernels)
        # Only the final norm has a launch of its own.
        assert kernels.count("add_norm") == 1

    @full
    @pytest.mark.parametrize("design", DESIGNS, ids=str)
    def test_each_design_passes_and_launches_its_fused_kernels(
        self, design, check, device, launched
    ):
        status, results = check([design], SIZES, "--backend", "triton")
        assert (status, [each["status"] for each in results]) == (0, ["passed"] * len(SIZES))
        selection = select_block(design.spec(torch.bfloat16), runtime_for(device), "triton")
        binaries = selection.plan.binaries(Limits(max_tokens=PREFILL.total_tokens))
        assert {each.kernel.name for each in binaries} <= {each.kernel.name for each in launched}

    @full
    def test_float16_passes(self, check, device):
        options = "--backend", "triton", "--dtype", "float16"
        assert check([DENSE, MOE_QUANTIZED], [ONE_TOKEN], *options)[0] == 0

    @pytest.mark.parametrize(
        ("kernel", "design", "size"),
        [
            ("gated_gemm", DENSE, ONE_TOKEN),
            pytest.param("joined_gemm", DENSE, ONE_TOKEN, marks=full),
            pytest.param("rope_attention", MOE, ONE_TOKEN, marks=full),
            pytest.param("route_tokens", MOE, ONE_TOKEN, marks=full),
            pytest.param("add_norm", DENSE_QUANTIZED, ONE_TOKEN, marks=full),
            pytest.param("merge_quantize", DENSE_QUANTIZED, ONE_TOKEN, marks=full),
            pytest.param("gated_activation", DENSE_QUANTIZED, ONE_TOKEN, marks=full),
            pytest.param("gated_activation", DENSE_FP8, ONE_TOKEN, marks=full),
            pytest.param("norm_rope", MOE, PREFILL, marks=full),
        ],
        ids=str,
    )
    def test_a_wrong_kernel_fails_its_case(self, kernel, design, size, check, device, monkeypatch):
        launch = Runtime.launch

        def swap_halves_of_results(self, binary, grid, *arguments):
            if binary.kernel.name != kernel:
                return launch(self, binary, grid, *arguments)
            tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
            before = [each.contiguous().flatten().view(torch.uint8).clone() for each in tensors]
            launch(self, binary, grid, *arguments)
            written = {
                each.data_ptr(): each
                for each, old in zip(tensors, before, strict=True)
                if not each.contiguous().flatten().view(torch.uint8).equal(old)
            }
            # Spoil only values, since a wrong index could be unsafe.
            for each in written.values():
                if each.dtype != torch.int32:
                    each.copy_(each.float().roll(each.shape[-1] // 2, -1))

        monkeypatch.setattr(Runtime, "launch", swap_halves_of_results)
        status, (result,) = check([design], [size], "--backend", "triton")
        assert (status, result["status"]) == (1, "failed")
        assert "wrong answer in" in result["reason"]
        assert "block 1" in result["reason"]

    def test_a_refused_block_is_skipped_with_the_reason(self, check, device, monkeypatch):
        def refuse(*arguments):
            raise Refusal("too wide")

        monkeypatch.setattr(CompiledBackend, "plan_block", refuse)
        # No other test has this design, so no selection is cached for it.
        design = DENSE._replace(format="mxfp8")
        _, (result,) = check([design], SIZES, "--backend", "triton")
        assert (result["status"], result["reason"]) == ("skipped", "triton: too wide")
