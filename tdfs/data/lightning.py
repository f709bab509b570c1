"""Keeping a batch's text through Lightning's conversion of its tensors to half precision."""

import sys
from typing import Any

from tensordict import NonTensorStack, TensorDict

from tdfs.data.compat import WholeStack


def keep_text_whole(batch: Any) -> Any:
    """The same batch. Its stacks are changed only where Lightning is in use."""
    if "lightning_utilities" in sys.modules:
        _mark_stacks(batch)
    return batch


def _mark_stacks(value: Any) -> None:
    if type(value) is NonTensorStack:
        value.__class__ = WholeStack
    elif type(value) in (TensorDict, dict):
        for entry in value.values():
            _mark_stacks(entry)
    elif type(value) in (list, tuple):
        for entry in value:
            _mark_stacks(entry)
