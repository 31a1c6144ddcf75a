"""Compile Triton kernels for a target, load them and launch them.

All contact with Triton's internals is here. Modules import Triton inside functions, so that
importing Glowplug does not.
"""
