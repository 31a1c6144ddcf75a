import pytest
import torch

from tests.blocks.support import Graphs


@pytest.fixture
def backend():
    torch.compiler.reset()
    return Graphs()
