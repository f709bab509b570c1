"""An index as files and folders, with no FUSE.

The views are loaded when first used, so that `tdfs --help` can import `nodes` without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tdfs.tree.views import Tree, TreeView, check_view, paths_of, sample_path, top_of

__all__ = ["Tree", "TreeView", "check_view", "paths_of", "sample_path", "top_of"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("tdfs.tree.views"), name)
