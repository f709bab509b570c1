"""msgpack and CBOR; and pickles and torch's files, which can run any code when they are loaded."""

import pickle
from typing import Any

from indexer.decoders.base import DecodeOptions, Decoder
from indexer.decoders.signatures import refuse_pointer
from indexer.schema import Field


class Msgpack(Decoder):
    name = "msgpack"
    extensions = ("msgpack", "mp", "msg")

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        import msgpack

        return msgpack.unpackb(value, strict_map_key=False)


class Cbor(Decoder):
    name = "cbor"
    extensions = ("cbor",)

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        import cbor2

        refuse_pointer(value)  # whose first bytes are valid CBOR
        return cbor2.loads(value)


class Pickle(Decoder):
    name = "pickle"
    extensions = ("pkl", "pickle", "pyd")
    gives = "object"

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        return options.unpickle(value)


class TorchFile(Decoder):
    """Unless pickles are allowed, it may hold only what `weights_only` loads."""

    name = "torch"
    extensions = ("pth", "pt")
    gives = "object"

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        try:
            return options.load_torch(value)
        except pickle.UnpicklingError:
            options.check_pickle()
            raise


DECODERS = Msgpack, Cbor, Pickle, TorchFile
