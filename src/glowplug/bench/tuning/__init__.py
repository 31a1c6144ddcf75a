"""`glowplug tune`: search for faster variants on the GPU at hand, and keep the table small.

`space.py` says what to try, `trials.py` times one candidate, `choose.py` turns timings into a short
list of variants, and `search.py` repeats those steps. The timer, the check of values and the
compiling of candidates are shared with tuning at warmup, in `glowplug.tuning`.
"""
