"""The tree as a FUSE mount."""
