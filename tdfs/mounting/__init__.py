"""An index as files: the tree, and the FUSE, kernel and fsspec ways to reach it."""
