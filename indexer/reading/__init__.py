"""From a published index to bytes."""
