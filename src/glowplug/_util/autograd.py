"""Ask autograd what it is doing."""

import torch
from torch.compiler import is_compiling


def is_recomputing() -> bool:
    """Whether gradient checkpointing is running a block again, within a backward pass.

    The model's step is over by then, and its pages may belong to other sequences.
    """
    return not is_compiling() and torch._C._current_graph_task_id() != -1
