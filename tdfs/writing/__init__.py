"""Writing shards. Only the values that need torch import it."""
