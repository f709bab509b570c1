"""Writes the `.idx` files of DALI's WebDataset reader from a tdfs index, and reads no tar.

Usage: python write_dali_idx.py SOURCE FOLDER
"""

import re
import sys
from itertools import groupby
from pathlib import Path

import tdfs

source, folder = sys.argv[1], Path(sys.argv[2])
index = tdfs.Index(source)
names = {row["path"]: row["name"] for row in index.sql("SELECT name, path FROM shards")}
members = index.sql("SELECT shard, path, offset, size FROM members ORDER BY shard, offset")

for shard, own in groupby(members, lambda member: member["shard"]):
    samples = []  # DALI takes members for one sample only if they are adjacent
    for member in own:
        path, offset, size = member["path"], member["offset"], member["size"]
        if offset is None or re.search(r"\s", path):
            sys.exit(f"{shard}: DALI cannot read {path!r}, which is compressed or has a space")
        if parts := re.fullmatch(r"((?:.*/)?[^./]+)\.([^/]*)", path):
            samples.append((parts[1], f"{parts[2]} {offset} {size} {path}"))
    lines = [
        " ".join(words for _, words in sample) for _, sample in groupby(samples, lambda s: s[0])
    ]
    (target := folder / f"{names[shard]}.idx").parent.mkdir(parents=True, exist_ok=True)
    target.write_text("\n".join([f"v1.2 {len(lines)}", *lines, ""]))
