"""Chooses the data files in a folder, and says which files are left out or seem to be missing."""

import os
import re
from collections import Counter
from collections.abc import Collection

from batchwell.errors import ConfigError, printable, some
from batchwell_workers.storage import files, layout, placeholders, saved_datasets
from batchwell_workers.storage.folders import Folder, Item
from batchwell_workers.storage.index import IndexBuilder


def in_folder(folder: Folder, suffixes: Collection[str], index: IndexBuilder) -> list[Item]:
    """Return the files under a folder that have one of these suffixes, in the natural order of their names."""
    items, others = [], []
    for prefix, entries in folder.walk(lambda name: layout.suffix(name) in suffixes):
        if prefix.endswith("_delta_log/") or (prefix == "metadata/" and any(".metadata.json" in n for n, _ in entries)):
            raise ConfigError(
                f"{folder} is a Delta or Iceberg table, whose files include rows that its log has removed. "
                "Export it as plain Parquet, or to serve every file give a path that ends in /**/*.parquet."
            )
        if "_temporary" in prefix.split("/"):  # what a Spark job that failed leaves behind
            entries = [(name, None) for name, _ in entries]
        items += [Item(folder, prefix + name, stamp) for name, stamp in entries if stamp]
        others += [prefix + name for name, stamp in entries if not stamp]
        index.progress(f"listing {printable(folder.name)}", len(items), None)
    if not items and (fallback := layout.fallback_suffixes(suffixes)):
        return in_folder(folder, {*suffixes, *fallback}, index)
    items, others = saved_datasets.own_files(folder, items, others)
    _note_missing_shards(items, index)
    if unpulled := _unpulled(folder, others, suffixes):
        if not items:
            raise ConfigError(f"{unpulled}.")
        index.note(f"{unpulled}.")
    if not items:
        holds = f"holds only {some(others)}" if others else "is empty or does not exist"
        raise ConfigError(f"{folder} {holds}. This type's files end in {', '.join(sorted(suffixes))}.")
    if suffixes == layout.AUDIO_SUFFIXES:
        others = [name for name in others if not name.endswith(layout.TRANSCRIPTS)]
    if others:
        index.note(f"left out files of other kinds: {some(others)}.")
    return sorted(_without_copies(items, index), key=lambda item: files.natural(item.name))


def _note_missing_shards(items: list[Item], index: IndexBuilder) -> None:
    """Warn if there are fewer files than names such as train-00002-of-00008 announce."""
    named = (re.fullmatch(r"(.*?)[0-9]+-of-([0-9]{1,9})(\D.*)?", item.name) for item in items)
    for (stem, total), count in Counter((found[1], int(found[2])) for found in named if found).items():
        if count < total:
            index.note(f"only {count} of the {total} files named {stem}* are there. Was the download cut short?")


def _without_copies(items: list[Item], index: IndexBuilder) -> list[Item]:
    """Leave out compressed copies of files that are also there uncompressed.

    The zstd command keeps its input file, and serving both files would repeat every sample.
    """
    names = {item.name for item in items}
    parts = (os.path.splitext(item.name) for item in items)
    copies = {stem + last for stem, last in parts if last.lower() in layout.COMPRESSED_SUFFIXES and stem in names}
    if copies:
        index.note(f"left out compressed copies of files that are also there uncompressed: {some(sorted(copies))}.")
    return [item for item in items if item.name not in copies]


def _unpulled(folder: Folder, others: list[str], suffixes: Collection[str]) -> str | None:
    """Describe the first data file for which a local folder holds only the DVC pointer, or return None."""
    tracked = [name.removesuffix(".dvc") for name in others if name.endswith(".dvc")]
    for path in (folder.show(name) for name in tracked if layout.suffix(name) in suffixes):
        if not os.path.exists(path) and (description := placeholders.describe_absent(path)):
            return f"{path} {description}"
    return None
