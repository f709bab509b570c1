"""Rollouts as steps, episodes and slices, and as a TorchRL storage."""
