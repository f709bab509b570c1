"""Bounds on input, far above real use, so that a damaged length cannot exhaust the machine."""

MAX_PATH_BYTES = 16 << 10
MAX_PATH_DEPTH = 256  # each folder on the way is recorded under its whole path
MAX_KEY_DEPTH = 64
MAX_TENSOR_DIMS = 32
MAX_TAR_EXTENSION_BYTES = 16 << 20
MAX_METADATA_BYTES = 1 << 30
MAX_LINE_BYTES = 256 << 20
MAX_INFLATED_BYTES = 1 << 40
MAX_FIELD_BYTES = 4 << 30
MAX_SHARD_ROWS = (1 << 31) - 1
MAX_COLUMNS = 1000
