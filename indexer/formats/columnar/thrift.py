"""Thrift's compact protocol, in which Parquet describes itself.

pyarrow does not show page headers. It shows the footer's column chunks, but asking about one that
is damaged or encrypted ends the process.
"""

from typing import Any, TypeAlias

Struct: TypeAlias = dict[int, Any]  # by field number

_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 7, 8, 9, 12
_INTEGERS = (4, 5, 6)
_LONG_LIST = 15  # in place of a length that follows


class Thrift:
    """Raises `IndexError` if the data ends too soon, and `ValueError` for nonsense."""

    def __init__(self, data: bytes) -> None:
        self._data, self.position = data, 0

    def struct(self) -> Struct:
        """Its integers, booleans, lists and structs. Any other value is None."""
        fields: Struct = {}
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._integer()
            kind = head & 15
            fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind)
        return fields

    def _value(self, kind: int) -> Any:
        if kind in _INTEGERS:
            return self._integer()
        if kind == _STRUCT:
            return self.struct()
        if kind == _LIST:
            head = self._byte()
            length = self._varint() if head >> 4 == _LONG_LIST else head >> 4
            return [self._value(head & 15) for _ in range(length)]
        if kind not in (_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY):
            raise ValueError(f"its metadata has a field of the unknown type {kind}")
        size = self._varint() if kind == _BINARY else 8 if kind == _DOUBLE else 1
        self.position += size
        if self.position > len(self._data):
            raise IndexError("its metadata ends too soon")
        return None

    def _integer(self) -> int:
        zigzag = self._varint()
        return zigzag >> 1 ^ -(zigzag & 1)

    def _varint(self) -> int:
        number = shift = 0
        while (byte := self._byte()) >= 0x80:
            number, shift = number | (byte & 0x7F) << shift, shift + 7
            if shift > 63:
                raise ValueError("its metadata has a number that is too long")
        return number | byte << shift

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]
