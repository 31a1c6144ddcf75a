"""Run the `python` blocks of one page, in order and in one namespace.

python -m tests.docs.snippets PAGE
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
import torch.distributed as dist

from tests.docs.pages import NEEDS_GPU, NEEDS_RANKS, code_blocks

_MODULE_NAME = "snippets_of_a_page"


@contextmanager
def _group_of_one_rank(code: str) -> Iterator[None]:
    """Make a group, unless the code makes its own from the variables that torchrun would set."""
    torchrun = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    if "init_process_group" not in code:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with patch.dict(os.environ, torchrun):
            yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def run_page(page: Path) -> None:
    # Dataclasses, Dynamo and Triton look a definition's module up by its name.
    module = sys.modules[_MODULE_NAME] = ModuleType(_MODULE_NAME)
    for block in code_blocks(page, "python"):
        # With the page's name and line numbers, tracebacks and Triton find the block's source.
        code = compile("\n" * block.line + block.code, str(page), "exec")
        if block.needs == NEEDS_GPU and not torch.cuda.is_available():
            continue
        with _group_of_one_rank(block.code) if block.needs == NEEDS_RANKS else nullcontext():
            exec(code, vars(module))


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
