"""The list of commands."""

from typing import Annotated

import typer

from tdfs.cli import browsing, demo, indexing, inspecting, mounting, packing

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        from importlib.metadata import version

        print(f"tdfs {version('tdfs')}")
        raise typer.Exit


@app.callback()
def tdfs(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Index tar, TensorDict and MDS shards where they lie; then browse, mount or train on them."""


for _command in (
    indexing.index,
    mounting.mount,
    mounting.unmount,
    browsing.ls,
    browsing.cat,
    inspecting.info,
    inspecting.locate,
    inspecting.sql,
    packing.pack,
    indexing.verify,
    indexing.merge,
    indexing.cache,
    demo.demo,
):
    app.command()(_command)
