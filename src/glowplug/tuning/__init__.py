"""Tuning at warmup: time each layer's candidates on the card, and keep the winners."""
