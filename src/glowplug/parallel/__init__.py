"""Several ranks: process groups that fail together, shards of tensors, and collectives."""
