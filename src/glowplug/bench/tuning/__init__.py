"""`glowplug tune`: search for faster variants on the GPU at hand, and keep the table small.

`space.py` says what to try, `trials.py` compiles and times one candidate, `choose.py` turns timings
into a short list of variants, and `search.py` repeats those steps.
"""
