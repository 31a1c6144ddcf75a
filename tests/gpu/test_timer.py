import torch

from glowplug.bench.machine import find_rig, measure_ceilings


def test_time_grows_with_work_and_the_cache_is_cold():
    rig = find_rig()
    ceilings = measure_ceilings(rig)
    assert ceilings.matmul["fp8_block"] > 0.9 * ceilings.matmul["bf16"] > 1e13
    # This fits in L2, so a warm cache would read it faster than memory can.
    data = torch.rand(2**22, device="cuda")
    once = rig.timer(data.sum)
    assert data.nbytes / once.time_us * 1e6 < 1.2 * ceilings.bandwidth
    cycles = [rig.timer(lambda n=n: torch.cuda._sleep(n * 10**5)).time_us for n in (1, 4)]
    assert 3.3 < cycles[1] / cycles[0] < 4.5
