"""Quantized checkpoints: their configs, their producers' tensor names, and their files."""
