"""Swap the linear layers of any torch model for Glowplug's. `glowplug.convert` is in `api.py`."""
