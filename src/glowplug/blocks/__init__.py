"""Tools for models that repeat a block: regional compile, offload and micro-batching."""
