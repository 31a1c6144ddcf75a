"""Tuning at warmup: time each layer's candidates on the card, and keep the winners.

`search.py` decides what to try next, by the estimates of `gains.py`. `building.py` compiles
candidates, `workbench.py` checks and times them, and `records.py` keeps the winners. All of it
knows a back end only through `Plan`, and an op only through `Op`. `warmup/tune.py` calls it.
"""
