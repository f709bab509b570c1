"""What reaching remote shards takes, and an index must never hold."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from indexer.names import to_bytes
from indexer.storage.locations import PIPE, Url, is_url

StorageOptions: TypeAlias = Mapping[str, Any]

_FILE_NAME = re.compile(r"[\w.+-]+\.(?:tar|tgz|zip|tdz|mds)(?:\.\w+)?\b")


class Command(NamedTuple):
    text: str
    folder: str


@dataclass(repr=False)
class Access:
    """Credentials and commands that the caller gave, by the location they are for."""

    options: StorageOptions = field(default_factory=dict)
    _urls: dict[str, Url] = field(default_factory=dict)
    _commands: dict[str, Command] = field(default_factory=dict)

    def admit(self, source: str) -> str:
        """The location of a URL or `pipe:` source. What it leaves out is kept here."""
        if source.startswith(PIPE):
            return self._admit_command(source.removeprefix(PIPE))
        url = Url.parse(source)
        if url.full == url.public:
            return url.public
        # URLs may differ in their queries alone.
        names = (url.public + (f"~{number}" if number > 1 else "") for number in count(1))
        return next(name for name in names if self._urls.setdefault(name, url) == url)

    def admit_folder(self, source: str) -> str:
        """The same, for a URL whose credentials are for all that lies below it."""
        url = Url.parse(source)
        folder = url._replace(rest=url.rest.rstrip("/") + "/")
        if url.full != url.public:
            self._urls[folder.public] = folder
        return folder.public

    def url(self, location: str) -> str:
        """With its credentials put back."""
        if location in self._urls:
            return self._urls[location].full
        folder = location
        while "/" in folder:
            folder = folder.rpartition("/")[0]
            if above := self._urls.get(f"{folder}/"):
                return above._replace(rest=location.partition("://")[2]).full
        return location

    def command(self, location: str) -> Command | None:
        return self._commands.get(location)

    def only(self, location: str) -> "Access":
        """No more than one shard needs, to send along with it."""
        urls = {location: Url.parse(self.url(location))} if is_url(location) else {}
        command = self.command(location)
        return Access(self.options, urls, {location: command} if command else {})

    def with_options(self, options: StorageOptions | None) -> "Access":
        chosen = self.options if options is None else dict(options)
        return replace(self, options=chosen, _urls=dict(self._urls))

    def _admit_command(self, text: str) -> str:
        command = Command(text, os.getcwd())
        digest = hashlib.sha256(to_bytes("\0".join(command))).hexdigest()[:16]
        names = _FILE_NAME.findall(re.sub(r"\?\S*", "", text))
        location = f"{PIPE}{digest}/{names[-1] if names else digest}"
        self._commands[location] = command
        return location
