"""Compile for a target, cache, load and launch: all contact with Triton's internals.

Modules here import Triton inside functions, so that importing Glowplug does not.
"""
