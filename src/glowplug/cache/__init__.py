"""The store of built files: entries, bundles and pruning. `base.py` has the contract."""
