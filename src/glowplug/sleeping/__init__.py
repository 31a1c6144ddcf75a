"""Lending a model's device memory to other work, such as a trainer.

- `api.py`: `sleep` and `wake`.
- `places.py`: where a model keeps its tensors, and which of them a reload brings back.
- `stand_in.py`: what takes a tensor's place while the model sleeps.
- `saved_storage.py`: the bytes behind such tensors, and their copy in host memory.

KV caches and CUDA graphs are reached through the contract in `_util/memory_holders.py`.
"""
