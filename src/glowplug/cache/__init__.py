"""Looking after the cache, and moving it."""
