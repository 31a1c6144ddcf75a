"""Tensor parallelism: split a transformers model over the ranks of a process group.

`plan.py` decides how each module is split, `splitting.py` cuts the model down to one rank's share,
and `modules.py` holds what then runs in its modules.
"""
