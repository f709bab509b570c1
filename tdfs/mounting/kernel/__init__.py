"""The tree as an EROFS image, which the kernel mounts and a FUSE daemon makes up as it is read.

The kernel then looks up, lists and opens files by itself, and asks the daemon only for bytes.
"""
