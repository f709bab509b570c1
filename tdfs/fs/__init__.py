"""A read-only tree over an index, and the FUSE mount that serves it."""
