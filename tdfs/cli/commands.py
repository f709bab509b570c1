"""The list of commands."""

import click

from tdfs.cli import browsing, demo, indexing, inspecting, mounting, packing


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tdfs", message="tdfs %(version)s")
def app() -> None:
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
    app.add_command(_command)
