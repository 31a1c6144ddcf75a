"""How this thread launches kernels. `jit/dependent.py` explains dependent launch and sets it."""

import threading


class _LaunchMode(threading.local):
    """Whether this thread's launches are dependent, and how many have been so far."""

    dependent = False
    # Whether that was asked for. If not, only the sum that ends split-K is a dependent launch.
    is_chosen = False
    # The next launch is not dependent, in any case.
    follows_collective = False
    dependent_count = 0


launch_mode = _LaunchMode()


def end_chain_at_collective() -> None:
    """Make the next launch an ordinary one, which starts only when the collective has ended.

    That ran on another stream. A CUDA graph could otherwise get a programmatic edge from it.
    `RankGroup.wait` calls this. Code that turns dependent launch off around its collectives calls
    it again afterwards.
    """
    launch_mode.follows_collective = launch_mode.dependent
