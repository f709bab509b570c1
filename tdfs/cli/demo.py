"""`tdfs demo`: the main job, on small shards made for it."""

import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from indexer.errors import TdfsError, reason
from tdfs.cli.terminal import emit

_TDFS = [sys.executable, "-P", "-m", "tdfs"]


@click.command()
@click.argument("folder", required=False, type=click.Path(path_type=Path, readable=False))
def demo(folder: Path | None) -> None:
    """Write small shards, index and mount them, and read an epoch.

    Without FOLDER, nothing is left behind.
    """
    from tdfs.cli import demo_shards

    with ExitStack() as stack:
        folder = (folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        try:
            demo_shards.write_shards(folder / "shards")
        except OSError as error:
            raise TdfsError(f"{error.filename or folder}: cannot write: {reason(error)}") from None
        emit(f"# Wrote images in tar and nested rollouts in .tdz to {folder / 'shards'}")
        _run(folder, "tdfs", "index", "shards")
        _run(folder, "tdfs", "info", "shards")
        _browse(folder)
        for name in ("images", "rollouts"):
            emit()
            emit(f'>>> ds = IndexedShardDataset("shards/{name}")')
            emit(">>> DataLoader(ds, batch_size=32, sampler=DistributedSampler(ds), num_workers=2)")
            sys.stdout.flush()
            for line in demo_shards.read_epoch(folder / "shards" / name):
                emit(line)


def _browse(folder: Path) -> None:
    from tdfs.mounting.libfuse import find_library

    looks = [
        ("ls", "images"),
        ("cat", "images/shapes-000.tar/000007.json"),
        ("ls", "rollouts/rollout-000.tdz/obs"),
        ("cat", "rollouts/rollout-000.tdz/obs/state.txt"),
    ]
    try:
        find_library()
        _run(folder, "tdfs", "mount", "shards", "mnt")
    except TdfsError as error:
        emit()
        emit(f"# Going on without a mount: {error}")
        for command, path in looks:
            _run(folder, "tdfs", command, "shards", path)
        return
    try:
        for command, path in looks:
            _run(folder, command, f"mnt/{path}")
    finally:
        _run(folder, "tdfs", "unmount", "mnt")


def _run(folder: Path, program: str, *arguments: str) -> None:
    line = shlex.join([program, *arguments])
    emit()
    emit(f"$ {line}")
    sys.stdout.flush()
    command = [*(_TDFS if program == "tdfs" else [program]), *arguments]
    if subprocess.run(command, cwd=folder, stderr=subprocess.STDOUT, check=False).returncode:
        raise TdfsError(f"`{line}` failed")
