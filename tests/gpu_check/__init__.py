"""`make gpu-check`: the stages, and the runner that takes pytest past a broken CUDA context."""
