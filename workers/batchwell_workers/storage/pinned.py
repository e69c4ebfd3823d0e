"""The files and the classes that a snapshot gives a source, in place of what its folders hold now."""

import bisect
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted, printable
from batchwell_workers.storage.folders import Folder, Item


class FilesFound(Exception):
    """Ends a scan that was started only to list a source's files."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.items = items


class Pinned:
    """A snapshot's files in its order. `firsts` has the number of each generation's first file."""

    def __init__(
        self,
        names: Sequence[str],
        sizes: Array,
        firsts: Sequence[int],
        is_live: Array,
        classes: list[str] | None,
        adds_classes: bool,
        takes_removed: bool,
    ) -> None:
        """With `takes_removed`, a removed file that is still there is taken, for the epochs before its removal."""
        self._names, self._sizes, self._firsts, self._is_live = names, sizes, firsts, is_live
        self._classes, self._adds_classes, self._takes_removed = classes, adds_classes, takes_removed
        self.is_present = is_live.copy()

    def items(self, folder: Folder) -> list[Item]:
        """Return the files that are there, in the snapshot's order, and record them in `is_present`."""
        self.folder, stamps = folder, folder.stamps(self._names)
        sizes = np.array([stamp.size if stamp else -1 for stamp in stamps], np.int64)
        self.is_present = (sizes == self._sizes) & (self._is_live | self._takes_removed)
        if len(odd := np.flatnonzero(self._is_live & ~self.is_present)):
            at, more = odd[0], f" The same goes for {counted(len(odd) - 1, 'more file')}." if len(odd) > 1 else ""
            file = printable(folder.show(self._names[at]))
            if sizes[at] < 0:
                raise ConfigError(
                    f"{file} is in the snapshot, and is gone.{more} Restore it, or take its removal in with "
                    "`batchwell snapshot CONFIG --epoch N`."
                )
            raise resized(file, sizes[at], self._sizes[at])
        taken = zip(self._names, stamps, self.is_present.tolist(), strict=True)
        self.taken = [Item(folder, name, stamp) for name, stamp, is_present in taken if stamp and is_present]
        return self.taken

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {self._names[at]: at for at in np.flatnonzero(self.is_present).tolist()}

    def generation_of(self, name: str) -> int:
        return bisect.bisect_right(self._firsts, self._numbers[name]) - 1

    def classes(self, in_use: Iterable[str], find: Callable[[], list[str] | None]) -> list[str] | None:
        """Return the classes in the snapshot's order. `find` returns those that the folders have now."""
        if self._classes is None:
            return find()
        if (found := find() if self._adds_classes else list[str]()) is None:
            return None
        spelt = {printable(name): name for name in [*found, *in_use]}
        return [spelt.get(name, name) for name in dict.fromkeys([*self._classes, *spelt])]


def resized(file: str, size: int, recorded: int) -> ConfigError:
    return ConfigError(
        f"{file} has {size:,} bytes, and had {recorded:,} in the snapshot, so its samples may be others. Restore it, "
        "and put new data in a new file. To start afresh, delete the .lock file beside the config."
    )
