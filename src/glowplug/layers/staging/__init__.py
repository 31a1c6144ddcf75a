"""How the layers check a checkpoint's tensors and write them: the staging half of `storage.py`.

A `WeightedLayer` goes through these in order:

- `reading.py`: parses the tensors of one module of the checkpoint into a weight and a bias.
- `stacking.py`: does that for many experts at once.
- `spellings.py`: prepares modules whose scales are stored in less usual ways.
- `slicer.py`: finds the rows and experts of the layer that a module is for. `linear.py` and
  `moe.py` add fused layers and experts, and `shares.py` cuts out this rank's share. `slices.py`
  holds the result.
- `validation.py`: works out the layer's new spec, and whether its storage can hold the slices.
  `peaks.py` reads their largest magnitudes for it, and `whole_scales.py` looks beyond a share.
- `assembly.py`: has dense slices quantized, in place if the plan can, and puts the rest together.

`checklist.py` tells a streamed update when such a layer has all its tensors.

`attention.py` stages the scales and sinks of attention, and `state.py` any other `StatefulLayer`.
"""
