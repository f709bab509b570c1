"""The part of EROFS's format that the image uses, as Linux's `fs/erofs/erofs_fs.h` lays it out."""

import stat
from struct import Struct
from typing import IO

import numpy as np

BLOCK = 512
MOST_BLOCKS = (1 << 32) - 1
LONGEST_NAME = 255
LONGEST_LINK = 4095

HEADER_SIZE = 2048  # the superblock and the table of devices, which the inodes follow
INODE_SLOT = 32  # an inode's number is its offset in these
TOP_INODE = HEADER_SIZE // INODE_SLOT

# The long form, with its data in consecutive blocks. After `EXTENDED` come the mode, size, first
# block, owner, group, time and count of links. The last byte is reserved, and must end up as 0.
INODE = Struct("<H2xH2xQI4xIIQ4xI15xB")
EXTENDED = 1
INODE_ADDRESS = np.dtype(
    {"names": ["block", "reserved"], "formats": ["<u4", "u1"], "offsets": [16, 63], "itemsize": 64}
)
CONTENT = Struct("<QI")  # an inode's size and first block
CONTENT_OFFSET = 8

_MAGIC = 0xE0F5E1E2
_SUPERBLOCK_OFFSET = 1024
_HAS_DEVICE_TABLE = 8
_SUPERBLOCK = Struct("<I8xBxHQ12xI40xI2xHH38x")
_DEVICE = Struct("<64xII56x")
_ENTRY = Struct("<QHBx")
_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFSOCK: 6,
    stat.S_IFLNK: 7,
}


def header(inodes: int, first_blocks: int, second_blocks: int) -> bytes:
    """For an image on two devices, where the block numbers of the second follow the first's."""
    device_slot = (_SUPERBLOCK_OFFSET + _SUPERBLOCK.size) // _DEVICE.size
    block_bits = BLOCK.bit_length() - 1
    superblock = _SUPERBLOCK.pack(
        _MAGIC, block_bits, TOP_INODE, inodes, first_blocks, _HAS_DEVICE_TABLE, 1, device_slot
    )
    device = _DEVICE.pack(second_blocks, first_blocks)
    return (bytes(_SUPERBLOCK_OFFSET) + superblock + device).ljust(HEADER_SIZE, b"\0")


class DirectoryWriter:
    """Packs entries into blocks. They must come in the order of their names' bytes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._room = file, BLOCK
        self._entries: list[tuple[bytes, int, int]] = []

    def add(self, name: bytes, inode: int, mode: int) -> None:
        size = _ENTRY.size + len(name)
        if size > self._room:
            self.end_block()
        self._entries.append((name, inode, mode))
        self._room -= size

    def end_block(self) -> None:
        heads, names, offset = [], [], _ENTRY.size * len(self._entries)
        for name, inode, mode in self._entries:
            heads.append(_ENTRY.pack(inode, offset, _TYPES[stat.S_IFMT(mode)]))
            names.append(name)
            offset += len(name)
        self._file.write(b"".join(heads + names).ljust(BLOCK, b"\0"))
        self._entries, self._room = [], BLOCK
