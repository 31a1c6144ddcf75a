import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _free_earlier_tests(_needs_gpu):
    """Freed in the middle of a test, their graphs and tensors would spoil a capture or a count."""
    gc.collect()
