-- Format version 3. The tables are private; docs/index-format.md explains them and the views.

-- `build` is an id, `options` is JSON, `samples` counts them, and `home` is the file's inode.
CREATE TABLE settings (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

-- A hash of the rest of the file, and how many times SQLite had written to it then.
CREATE TABLE checksum (digest BLOB NOT NULL, commits INTEGER NOT NULL);

CREATE TABLE shard_files (
    id INTEGER PRIMARY KEY,  -- stays as it is when other shards come and go
    position INTEGER NOT NULL,
    first_sample INTEGER NOT NULL,
    name TEXT NOT NULL,      -- its path in the mount
    location TEXT NOT NULL,  -- relative to the index
    format TEXT NOT NULL,
    samples INTEGER NOT NULL,
    members INTEGER NOT NULL,
    size INTEGER NOT NULL,
    mtime_ns INTEGER NOT NULL,
    version TEXT NOT NULL,   -- inode, change time and attributes; or the store's tag
    fingerprint BLOB NOT NULL,
    inflated_size INTEGER,   -- of a compressed shard
    base_mtime INTEGER NOT NULL,
    has_sample_records INTEGER NOT NULL,
    grid_layout INTEGER,     -- fields at evenly spaced offsets, which need no records
    grid TEXT,               -- JSON: their starts, strides and sizes
    grid_size INTEGER,       -- NULL if the shard has a reader, which alone knows a sample's size
    oddities TEXT NOT NULL,  -- JSON: counts by description
    error TEXT,              -- why the shard was skipped
    is_copy INTEGER NOT NULL,  -- `version` is that of a copy of the file that was scanned
    value_kinds TEXT NOT NULL, -- JSON: for each column, a count and an example of each kind of value
    split_parts TEXT NOT NULL, -- JSON: of a split archive, each file's stamp by what it adds to `location`
    companions TEXT NOT NULL,  -- JSON: the stamp of each other file that its scan asked for, or null
    is_folder INTEGER NOT NULL,
    row_bytes INTEGER NOT NULL,  -- about what a row takes in memory, if its size does not tell
    inside TEXT,             -- JSON: path, row, offset and size in the shard that holds it, which comes earlier
    ring TEXT,               -- JSON: a replay buffer's ndim and oldest row
    declared_split TEXT,     -- such as train or test
    has_keys INTEGER NOT NULL,         -- its records hold them; if not, a sample is SHARD/ROW
    has_reader INTEGER NOT NULL,       -- its format finds its values, and its records have no parts
    scan INTEGER,                      -- the seal of the blobs that its scan gave
    is_reproducible INTEGER NOT NULL,  -- 0 if a new scan may rightly give other rows
    awaits_scan INTEGER NOT NULL,      -- an upgrade has yet to reach the shard
    seal INTEGER NOT NULL
);

-- Only a manifest has any. It then lacks `records`, `column_values` and the views over them.
CREATE TABLE segments (
    first_id INTEGER PRIMARY KEY,  -- which is added to the id of each of its shards
    ids INTEGER NOT NULL,
    file TEXT NOT NULL,            -- relative to the manifest
    build TEXT NOT NULL,
    size INTEGER NOT NULL
);

-- A sample, or a member that is in no sample. Samples have the lower rows.
CREATE TABLE records (
    id INTEGER PRIMARY KEY,  -- the shard's id << 32 | row
    layout INTEGER NOT NULL,
    spans TEXT NOT NULL,     -- offset,size of each part, then a seal
    key TEXT,                -- key || suffix is a part's path
    alias TEXT,              -- the sample's key, where it is not that
    folder INTEGER,          -- a hash of the key's folder
    size INTEGER NOT NULL,
    mtimes,                  -- less the shard's base_mtime: one for all parts, or text with each
    links TEXT               -- JSON: [text, member with the bytes] by position
);

CREATE TABLE parts (
    layout INTEGER,
    position INTEGER,
    field TEXT,              -- JSON
    suffix TEXT NOT NULL,
    mode INTEGER NOT NULL,
    header INTEGER NOT NULL,
    PRIMARY KEY (layout, position)
) WITHOUT ROWID;

CREATE TABLE layout_uses (
    shard INTEGER,
    layout INTEGER,
    samples INTEGER NOT NULL,
    PRIMARY KEY (shard, layout)
) WITHOUT ROWID;

CREATE TABLE field_totals (field TEXT NOT NULL, samples INTEGER NOT NULL);

CREATE TABLE extents (
    shard INTEGER NOT NULL,
    start INTEGER NOT NULL,
    size INTEGER NOT NULL,
    method TEXT NOT NULL,
    offset INTEGER NOT NULL,
    length INTEGER NOT NULL,
    detail BLOB NOT NULL,
    seal INTEGER NOT NULL,
    PRIMARY KEY (shard, start)
);

-- Each is stored once, however many shards have it. Its id is its seal.
CREATE TABLE blobs (id INTEGER PRIMARY KEY, data BLOB NOT NULL);

-- What else is known of a shard: `hashes`, and the parts of its scan (see scans.py).
CREATE TABLE shard_blobs (
    shard INTEGER,
    name TEXT,
    blob INTEGER NOT NULL,
    PRIMARY KEY (shard, name)
) WITHOUT ROWID;

-- Each also has the tables attached_ID and matches_ID; see key_join.py. The columns that come from
-- fields are in column_values, which has a record's id and then c0, c1 and so on.
CREATE TABLE attached_tables (id INTEGER PRIMARY KEY, position INTEGER NOT NULL, description TEXT NOT NULL);

-- A cache of the columns, which every build derives from the tables above; see columns.py.
CREATE TABLE column_arrays (origin TEXT, first_id INTEGER, data BLOB NOT NULL, PRIMARY KEY (origin, first_id));

CREATE VIEW shards AS
SELECT name, location AS path, format, first_sample, samples, size, error
FROM shard_files ORDER BY position;

CREATE VIEW members AS
SELECT shard, path, CASE WHEN is_plain AND address < 1 << 50 THEN address END AS offset, size
FROM (
    SELECT
        s.location AS shard,
        r.key || p.suffix AS path,
        s.inflated_size IS NULL AS is_plain,
        json_extract('[' || r.spans || ']', '$[' || (2 * p.position) || ']') AS address,
        json_extract('[' || r.spans || ']', '$[' || (2 * p.position + 1) || ']') AS size
    FROM shard_files AS s
    CROSS JOIN records AS r ON r.id >= s.id << 32 AND r.id < (s.id + 1) << 32
    CROSS JOIN parts AS p ON p.layout = r.layout
    WHERE p.mode >> 12 = 8  -- regular files
);
