"""Process groups: ranks that exchange data and fail together."""
