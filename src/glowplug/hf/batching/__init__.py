"""transformers' continuous batching, on Glowplug's attention and layers.

transformers keeps its scheduler, its KV cache and its CUDA graphs. Its manager is handed a stand-in
for the model, which turns each batch into a `Step` over that cache. Only `internals.py` knows the
private parts of transformers.
"""
