"""Reading byte ranges, wherever and however the bytes are kept.

`open_origin` turns a shard's location into an `Origin`, which gives its bytes as they are stored.
A `ShardStream` over that gives them decompressed, at the offsets that an index holds.

    where a shard is    locations, listing, globs, companions, mount_table
    its stored bytes    stream, opening; local, file_set, loose, pipe, remote/
    decompressed        extents, compression, copies
    the disk cache      cache, cache_file, locks
"""
