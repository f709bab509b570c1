"""The shard formats. Each is a module or package with a `Format`, which `registry` lists."""
