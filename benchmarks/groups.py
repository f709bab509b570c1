"""Every group of rows. A group is a function that takes the workloads and yields `Row`s."""

from benchmarks import commands, indexing, loading, memory, mounting, reading, remote, scale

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
        reading.mds,
        loading.jpeg,
        commands.ls,
        mounting.mount,
        mounting.start,
        remote.remote,
    )
}
DEFAULT = TIMED | {"memory": memory.memory}
GROUPS = DEFAULT | {"scale": scale.scale}
