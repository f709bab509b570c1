"""Every group of rows. A group is a function that takes the workloads and yields `Row`s."""

from benchmarks import (
    commands,
    episodes,
    growth,
    indexing,
    loading,
    loose,
    memory,
    mounting,
    photos,
    published,
    reading,
    remote,
    rows,
    scale,
    segments,
    tfrecords,
    tokens,
    transitions,
    video,
    viewing,
    writing,
)

TIMED = {
    group.__name__: group
    for group in (
        indexing.index,
        reading.read,
        reading.single,
        loading.loader,
        reading.shards,
        reading.cold,
        reading.tdz,
        transitions.transitions,
        reading.mds,
        loading.jpeg,
        photos.photos,
        loose.loose,
        loose.speech,
        commands.ls,
        mounting.mount,
        mounting.start,
        mounting.kernel,
        remote.remote,
        published.views,
        episodes.slices,
        writing.extend,
        growth.grow,
        tfrecords.tfrecord,
        rows.text,
        rows.sparse,
        tokens.jsonl,
        tokens.packed,
        video.lerobot,
        video.clips,
        video.robomimic,
        rows.parquet,  # last, since Lance does not survive a fork
    )
}
DEFAULT = TIMED | {"memory": memory.memory, "wide": scale.wide}
GROUPS = DEFAULT | {
    group.__name__: group
    for group in (
        scale.scale,
        segments.segments,
        segments.passes,
        viewing.viewer,
        published.attach,
        published.columns,
    )
}
