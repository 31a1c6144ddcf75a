"""Small helpers that know nothing of kernels or models. Nothing here is public."""
