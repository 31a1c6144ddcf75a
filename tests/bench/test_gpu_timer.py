import os

import pytest
import torch

from glowplug.bench.machine import find_bench_gpu, measure_ceilings

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.gpu_timer,
    pytest.mark.skipif(
        "PYTEST_XDIST_WORKER" in os.environ, reason="timing needs the GPU to itself"
    ),
]


def test_time_grows_with_work():
    bench_gpu = find_bench_gpu()
    short, long = (
        bench_gpu.timer(lambda n=n: torch.cuda._sleep(n * 10**5)).time_us for n in (1, 4)
    )
    assert 3.3 < long / short < 4.5
    rates = measure_ceilings(bench_gpu).matmul
    assert rates["fp8_block"] > 0.9 * rates["bf16"] > 1e13


def test_the_flush_makes_the_cache_cold():
    cold, warm = find_bench_gpu().timer, find_bench_gpu().timer
    warm._filler = warm._filler[:1]
    data = torch.rand(torch.cuda.get_device_properties().L2_cache_size // 16, device="cuda")
    assert cold(data.sum).time_us > 1.1 * warm(data.sum).time_us
