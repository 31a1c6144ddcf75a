"""`glowplug serve`: transformers' OpenAI-compatible server, on one warmed Glowplug model.

Only `internals.py` knows the private parts of that server.
"""
