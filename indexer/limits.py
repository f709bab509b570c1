"""Bounds on input, far above real use, so that a damaged length cannot exhaust the machine."""

PATH_BYTES = 16 << 10
KEY_DEPTH = 64
TENSOR_DIMS = 32
TAR_EXTENSION_BYTES = 16 << 20
METADATA_BYTES = 1 << 30
INFLATED_BYTES = 1 << 40
FIELD_BYTES = 4 << 30
SHARD_ROWS = (1 << 31) - 1
