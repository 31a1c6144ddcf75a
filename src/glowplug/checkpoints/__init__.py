"""Quantized checkpoints: their configs, their producers' tensor names, and their files.

`producers/` reads a quantization config into a `Quantization` (`schemes.py`), which gives each
module a `Scheme`. `tensors.py` then reads a module's tensors according to its scheme, by
the names in `suffixes.py` and with `scale_reader.py`. `sources.py` gives the tensors, from a
mapping or from files (`safetensors_file.py`, `safetensors_header.py`). `gathering.py` reads a
sharded trainer's DTensors.
"""
