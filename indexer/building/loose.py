"""Whether the loose files of a source are its dataset, and which folders of them are."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from statistics import mean

from indexer.building import passed_over
from indexer.building.passed_over import Reason, SourceWarning
from indexer.errors import SourceError
from indexer.formats.base import Format, Priority
from indexer.formats.detect import format_by_name
from indexer.formats.files import (
    METADATA_NAMES,
    is_decoded,
    is_media,
    is_media_or_text,
    leading_extensions,
)
from indexer.storage.listing import SourcePath
from indexer.storage.loose import Survey

_SAMPLED_FILES = 16


def possible_shards(folder: SourcePath, chosen_format: str = "") -> Iterator[str]:
    """The names of its files, less those that only a sample would be: images, or many texts."""
    survey = folder.survey()
    has_media = any(map(is_media, survey.counts))
    unnamed = set()
    for extension, names in survey.examples.items():
        is_few = survey.is_named_in_full(extension)
        is_sample = is_media(extension) or (is_decoded(extension) and (has_media or not is_few))
        may_be_part = is_few and len(extension) == len(".au")  # as `split` names them
        if is_sample and not may_be_part and not format_by_name(names[0], chosen_format):
            continue
        if is_few:
            yield from names
        else:
            unnamed.add(extension)
    yield from folder.files_with(unnamed) if unnamed else ()


def example_in(folder: SourcePath) -> SourcePath:
    """One of its commonest files."""
    survey = folder.survey()
    return folder / survey.examples[max(survey.counts, key=survey.counts.__getitem__)][0]


def metadata_in(folders: Collection[SourcePath]) -> list[SourcePath]:
    """The tables that describe the files below them, as on the Hugging Face Hub."""
    return [
        file
        for folder in folders
        for name in METADATA_NAMES
        if name[name.rfind(".") :] in folder.survey().counts and (file := folder / name).exists()
    ]


class LooseFolders:
    """The folders of a source that have files.

    Attributes:
        leading: Those that have a file which a sample can be made around.
    """

    def __init__(self, folders: Collection[SourcePath]) -> None:
        self._counts = Counter[str]()
        for folder in folders:
            self._counts.update(folder.survey().counts)
        self._extensions = leading_extensions(self._counts)
        self.leading = [folder for folder in folders if self._own(folder.survey())]

    def are_the_dataset(
        self, shards: Mapping[SourcePath, Format | None], reasons: Collection[Reason]
    ) -> bool:
        """Given the shards beside them, and why any other files were passed over."""
        known = sum(n for one, n in self._counts.items() if is_decoded(one) or is_media(one))
        has_media = all(map(is_media, self._extensions))
        if not self.leading or (not has_media and (known < 2 or 2 * known <= self._counts.total())):
            return False
        if not shards:
            return has_media or not any(reason.looks_like_shard for reason in reasons)
        priority = max(found.priority if found else Priority.SHARD for found in shards.values())
        if priority == Priority.TABLE or (priority == Priority.SHARD and not has_media):
            return False
        if priority == Priority.LAST:
            return self._outweigh(shards, times=1)
        if self._outweigh(shards, times=2):  # and so are not just an unpacked copy
            raise SourceError(
                f"{next(iter(shards)).location} is a shard, but the loose files beside it, such "
                f"as {self._examples()[0].name}, have more bytes",
                remedy=f"{passed_over.CHOOSE_A_FORMAT} Loose files are `files`.",
            )
        return False

    def check_reached_once(self, again: Mapping[str, SourcePath]) -> None:
        """A folder's name is a class or a split, so no link to it may be passed over."""
        for folder in self.leading if again else ():
            real = Path(folder.real_location())
            for other in filter(None, (again.get(str(one)) for one in (real, *real.parents))):
                raise SourceError(
                    f"{other.location} leads to the same files as {folder.location}",
                    remedy="Leave one of them out with `tdfs index --exclude`.",
                )

    def note(self, shards: Mapping[SourcePath, Format | None]) -> list[str]:
        """For when they are not the dataset."""
        count = sum(n for extension, n in self._counts.items() if is_media(extension))
        note = f"passed over loose images, audio and arrays: {count:,}"
        are_tables = all(found and found.priority == Priority.TABLE for found in shards.values())
        if count and shards and are_tables and self._outweigh(shards, times=1):
            return [SourceWarning(f"{note}. To make those the dataset, give --format files")]
        return [note] if count else []

    def _own(self, survey: Survey) -> list[str]:
        return [extension for extension in survey.counts if extension in self._extensions]

    def _examples(self) -> list[SourcePath]:
        kinds = [
            (f, one) for f in self.leading for one in self._own(f.survey()) if is_media_or_text(one)
        ]
        chosen = kinds[:: len(kinds) // _SAMPLED_FILES + 1]
        return [folder / folder.survey().examples[one][0] for folder, one in chosen]

    def _outweigh(self, shards: Collection[SourcePath], times: int) -> bool:
        """Judged by a few of the files, and by no more shards than it takes.

        Arrays do not count, since they may be a model's weights.
        """
        count = sum(self._counts[one] for one in self._extensions if is_media_or_text(one))
        if count <= len(shards):
            return False
        left = count * mean(map(passed_over.size_of, self._examples())) / times
        return all((left := left - passed_over.size_of(shard)) > 0 for shard in shards)
