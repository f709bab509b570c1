"""The default decoders without a shard, for tests that try thousands of files."""

from indexer.decoders.stored_value import StoredValue
from tdfs.plugins import DecodeOptions, Field, Kind


def decode_image(raw, images="rgb"):
    """With what was warned of."""
    warned = []

    class Options(DecodeOptions):
        def warn(self, field, message):
            warned.append(message)

    return StoredValue(Field(("img",), Kind.FILE), raw).decode(Options(images=images)), warned
