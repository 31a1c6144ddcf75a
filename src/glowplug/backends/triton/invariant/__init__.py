"""What batch-invariant specs run on. `docs/batch-invariance.md` says what that guarantees.

variants.py    GEMM and MoE: the usual kernels, with variants that all add in the same order
attention.py   one binary for prefill and decode, over fixed segments of keys
torch_ops.py   the products and sums that a model would otherwise leave to torch
"""
