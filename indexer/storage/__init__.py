"""Reading byte ranges, wherever and however the bytes are kept.

`open_origin` turns a shard's location into an `Origin`, which gives its bytes as they are stored.
A `ShardStream` over that gives them decompressed, at the offsets that an index holds.
"""
