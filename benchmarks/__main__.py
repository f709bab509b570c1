import argparse
import os
import tempfile
from pathlib import Path

import torch

from benchmarks import indexing, loading, memory, mounting, reading, remote, scale
from benchmarks.workloads import Workloads

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        indexing.index,
        reading.read,
        loading.loader,
        reading.shards,
        reading.cold,
        reading.tdz,
        reading.mds,
        loading.jpeg,
        mounting.mount,
        mounting.start,
        remote.remote,
        memory.memory,
        scale.scale,
        scale.extremes,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure tdfs beside its peers.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    default = Path(tempfile.gettempdir(), "tdfs-benchmarks")
    parser.add_argument("--data", type=Path, default=default, help="where the data is kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {unknown.pop()}")
    os.environ["TDFS_CACHE_DIR"] = str(arguments.data / "cache")
    torch.set_num_threads(1)  # as in a DataLoader worker
    print("| Work | Beside | tdfs | Peer | Ratio (range) |\n|---|---|---|---|---|")
    for name in arguments.names or BENCHMARKS:
        for result in BENCHMARKS[name](Workloads(arguments.data.absolute())):
            print(result.row(), flush=True)


if __name__ == "__main__":
    main()
