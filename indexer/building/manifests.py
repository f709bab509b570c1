"""Files in which a folder says which of the files below it are data, and of which split."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from indexer.errors import SourceError
from indexer.formats.base import read_side_file
from indexer.storage.globs import glob_pattern
from indexer.storage.listing import SourcePath

DEFAULT_CONFIG = "default"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---", re.DOTALL)
_TFDS_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class Manifest(NamedTuple):
    """Paths are from its folder. A split of None leaves it to the words in the path."""

    file: SourcePath
    names: Mapping[str, str | None] = {}
    patterns: Iterable[tuple[re.Pattern[str], str | None]] = ()
    required: Iterable[str] = ()

    def splits_of(self, path: str) -> set[str | None]:
        """Empty for a file that is not data."""
        splits = {split for pattern, split in self.patterns if pattern.match(path)}
        return splits | {self.names[path]} if path in self.names else splits


def manifest_of(folder: SourcePath, config: str) -> Manifest | None:
    """A file that only has a manifest's name is none."""
    readers: dict[str, Callable[[SourcePath, str], Manifest | None]] = {
        "state.json": _saved_dataset,
        "dataset_dict.json": _saved_splits,
        "dataset_info.json": _tfds,
        "meta/info.json": _lerobot,
        "README.md": lambda file, text: _hub_card(file, text, config),
    }
    for path in sorted(readers, key=lambda path: not (config and path == "README.md")):
        if not (file := folder / path).exists() or file.is_folder:
            continue
        try:
            text = read_side_file(file.open()).decode("utf-8-sig", "replace")
            if manifest := readers[path](file, text):
                return manifest
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise SourceError(
                f"{file.location}: cannot tell which files it lists "
                f"({type(error).__name__}: {error})",
                remedy="Mend it, or name the shards with a glob.",
            ) from None
    return None


def table_with_log(folder: SourcePath) -> str | None:
    """The kind of table that a folder is, if only its log says which rows it has."""
    for child in folder.subfolders():
        if child.name == "_delta_log":
            return "a Delta Lake"
        if child.name == ".hoodie":
            return "a Hudi"
        is_metadata = child.name == "metadata"
        if is_metadata and any(".metadata.json" in file.name for file in child.children()):
            return "an Iceberg"
    return None


def _saved_dataset(file: SourcePath, text: str) -> Manifest | None:
    """As `Dataset.save_to_disk` writes it. Its `_split` outlives a `train_test_split`."""
    if '"_data_files"' not in text:
        return None
    names = [entry["filename"] for entry in json.loads(text)["_data_files"]]
    return Manifest(file, dict.fromkeys(names), required=names)


def _saved_splits(file: SourcePath, text: str) -> Manifest:
    splits = json.loads(text)["splits"]
    return Manifest(file, patterns=[(re.compile(f"{re.escape(name)}/"), name) for name in splits])


def _tfds(file: SourcePath, text: str) -> Manifest | None:
    if '"shardLengths"' not in text:
        return None
    info, names = json.loads(text), {}
    for split in info["splits"]:
        count = len(split.get("shardLengths", ()))
        for number in range(count):
            parts = {
                "DATASET": info["name"],
                "SPLIT": split["name"],
                "FILEFORMAT": info.get("fileFormat", "tfrecord"),
                "SHARD_INDEX": f"{number:05}",
                "NUM_SHARDS": f"{count:05}",
                "SHARD_X_OF_Y": f"{number:05}-of-{count:05}",
            }
            name = split.get("filepathTemplate", _TFDS_TEMPLATE)
            for word, value in parts.items():
                name = name.replace(f"{{{word}}}", value)
            names[name] = split["name"]
    return Manifest(file, names)


def _lerobot(file: SourcePath, text: str) -> Manifest | None:
    if '"codebase_version"' not in text or '"data_path"' not in text:
        return None
    info = json.loads(text)
    splits = list(info.get("splits") or ())  # several are ranges of episodes, and not of files
    pattern = glob_pattern(re.sub(r"\{[^}]*\}", "*", info["data_path"]))
    return Manifest(file, patterns=[(pattern, splits[0] if len(splits) == 1 else None)])


def _hub_card(file: SourcePath, text: str, wanted: str) -> Manifest | None:
    header = _FRONT_MATTER.match(text)
    if not header or not re.search(r"^configs\s*:", header[1], re.MULTILINE):
        return None
    import yaml

    try:  # every value is text, so that the configuration `no` is Norwegian
        listed = yaml.load(header[1], yaml.BaseLoader)["configs"]
    except yaml.YAMLError as error:
        raise ValueError(error) from None
    configs = {one["config_name"]: one for one in listed or () if isinstance(one, dict)}
    if not configs:  # old cards list only names
        return None
    marked = [name for name, one in configs.items() if one.get("default", "").lower() == "true"]
    only = list(configs) if len(configs) == 1 else []
    config = configs.get(wanted or [*marked, *only, DEFAULT_CONFIG][0])
    if config is None:
        cause = f"has no configuration {wanted!r}" if wanted else "has no default configuration"
        raise SourceError(
            f"{file.location}: {cause}; there are {', '.join(configs)}",
            remedy="Choose one with config=, or with `tdfs index --config`.",
        )
    folder = config.get("data_dir", "")
    patterns = [
        (glob_pattern("/".join(p for p in f"{folder}/{glob}".split("/") if p not in ("", "."))), s)
        for s, globs in _data_files(config.get("data_files"))
        for glob in ([globs] if isinstance(globs, str) else globs)
    ]
    return Manifest(file, patterns=patterns)


def _data_files(files: Any) -> list[tuple[str | None, Any]]:
    """Each split with its glob or globs, from any of the forms that `datasets` takes."""
    if not files:
        return [(None, "**")]
    if isinstance(files, dict):
        return list(files.items())
    if isinstance(files, list) and isinstance(files[0], dict):
        return [(entry["split"], entry["path"]) for entry in files]
    return [("train", files)]
