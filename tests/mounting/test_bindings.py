"""What tdfs relies on in fusepy and mfusepy that they do not promise. Nothing is mounted."""

import pytest

from tdfs.mounting.fuse.operations import CALLBACKS
from tests.support.tools import python

# A binding keeps the first libfuse that it loads, so each needs a process of its own.
CALL_EACH_CALLBACK = """
    import importlib, os, sys
    from pathlib import Path
    from tdfs.mounting.fuse import bindings, operations

    library = bindings.find_library()
    os.environ["FUSE_LIBRARY_PATH"] = library.path
    binding = importlib.import_module("mfusepy" if library.major_version == 3 else "fuse")

    def answering(callback):
        return lambda *arguments: print(callback.__name__)

    def call_each(argc, argv, table, *rest):
        for name in operations.CALLBACKS:
            callback = getattr(table.contents, name)
            callback(*(kind() for kind in callback.argtypes))
        return 0

    bindings.answering = answering
    binding.fuse_main_real = binding._libfuse.fuse_main_real = call_each
    bindings.run(library, None, Path("unused"), print)
"""


@pytest.mark.usefixtures("each_libfuse")
@pytest.mark.slow
def test_libfuse_reaches_each_operation():
    assert python(CALL_EACH_CALLBACK).split() == list(CALLBACKS)
