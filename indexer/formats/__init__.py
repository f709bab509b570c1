"""The shard formats. Each is a module or package with a `Format`, which `registry` lists.

The other modules are shared:

    base                             what a format is
    detect, other_formats            which format a file is, or which one that is not read
    archive, path_table, grouping    an archive's members, and the samples that they make
    offset_tables                    formats whose spans the index keeps in SQL
    lines                            what JSON Lines and CSV have in common
"""
