"""Shards as a PyTorch dataset.

`pipeline` reads a batch in four stages, `views` derives one dataset from another, and `collation`
turns samples into a batch. This file imports nothing, so that `naming` can be had without torch.
"""
