"""Pickles and torch's files, which can run any code when they are loaded."""

import pickle
from typing import Any

from indexer.decoders.base import DecodeOptions, Decoder
from indexer.schema import Field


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


DECODERS = Pickle, TorchFile
