"""Repositories on the Hugging Face hub: hf://datasets/OWNER/NAME[@REVISION]/PATH.

A revision is resolved to its commit once. A commit never changes, so reads need no check of their version.
"""

import re
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from batchwell.errors import ConfigError
from batchwell_workers.runtime import extras
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.stores.base import Answer, Entry, Store, range_header, time_limit, to_stamp

_PATH = re.compile(
    r"(?:(?P<kind>dataset|space|model)s/|(?!(?:dataset|space|model)s/))(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[\w.-]+|[^/]+))?(?:/(?P<path>.*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


class _Place(NamedTuple):
    kind: str
    repo: str
    revision: str
    path: str


def _parse(path: str) -> _Place | None:
    """Parse a hub path. Returns None for a path above the level of a repository."""
    if not (found := _PATH.fullmatch(path.removeprefix("hf://"))):
        return None
    return _Place(found["kind"] or "model", found["repo"], unquote(found["revision"] or "main"), found["path"] or "")


class HubStore(Store):
    refusal_advice = (
        "Check the repository's name. If it is private or gated, accept its terms on the hub, and log in with "
        "`hf auth login` or set HF_TOKEN."
    )

    def __init__(self, scheme: str, options: Mapping[str, Any], retry: float) -> None:
        super().__init__(scheme, retry)
        if unknown := sorted(options.keys() - {"token", "endpoint"}):
            raise ConfigError(f"options has {unknown[0]!r}; for hf:// it takes token and endpoint.")
        self._hub = extras.need("huggingface_hub", "hub", "a path that starts with hf://")
        self._api = self._hub.HfApi(**options)
        self._commits: dict[tuple[str, str, str], str] = {}
        self._trees: dict[_Place, dict[str, Stamp | None]] = {}
        self._listing_lock = threading.Lock()

    def pin(self, path: str) -> str:
        if (place := _parse(path)) is None:
            return path
        commit = self._commit(place)
        return f"{place.kind}s/{place.repo}@{commit}/{place.path}".rstrip("/")

    def _commit(self, place: _Place) -> str:
        kind, repo, revision, _ = place
        if _COMMIT.fullmatch(revision):
            return revision
        if place[:3] not in self._commits:
            ask = partial(self._api.repo_info, repo, repo_type=kind, revision=revision, timeout=time_limit())
            commit = self._commits[place[:3]] = self.retrying(f"hf://{kind}s/{repo}@{revision}", ask).sha
            self.notes.append(
                f"{repo} is read at commit {commit}, where {revision} is now. To get the same data after a restart, "
                f"write {repo}@{commit} in the path."
            )
        return self._commits[place[:3]]

    def children(self, url: str) -> list[Entry]:
        return self._list(url, recursive=False)

    def all_files(self, url: str) -> list[Entry]:
        return self.retrying(url, partial(self._list, url, recursive=True))

    def _list(self, url: str, recursive: bool) -> list[Entry]:
        if (place := _parse(url)) is None:
            raise FileNotFoundError(url)
        kind, repo, _, path = place
        found = self._api.list_repo_tree(repo, path, recursive=recursive, revision=self._commit(place), repo_type=kind)
        try:
            return [
                Entry(each.path.removeprefix(f"{path}/" if path else ""), not hasattr(each, "size"), _stamp_of(each))
                for each in found
            ]
        except self._hub.errors.EntryNotFoundError:
            raise FileNotFoundError(url) from None

    def stamp(self, url: str) -> Stamp | None:
        """Return a file's stamp from the cached listing of its folder.

        The hub limits the rate of requests, and a pattern may name thousands of files.
        """
        folder, _, name = url.rpartition("/")
        if (place := _parse(folder)) is None:
            return None
        with self._listing_lock:
            if place not in self._trees:
                self._trees[place] = {entry.name: entry.stamp for entry in self.children(folder)}
        return self._trees[place].get(name)

    def read(self, url: str, start: int, size: int, expected: Stamp) -> Answer:
        place = _parse(url)
        assert place
        address = self._hub.hf_hub_url(
            place.repo, place.path, repo_type=place.kind, revision=self._commit(place), endpoint=self._api.endpoint
        )
        headers = self._hub.utils.build_hf_headers(token=self._api.token)
        headers |= {"Range": range_header(start, size), "Accept-Encoding": "identity"}
        response = self._hub.get_session().get(
            address, headers=headers, follow_redirects=True, timeout=time_limit(size)
        )
        self._hub.utils.hf_raise_for_status(response)
        return response.content, expected


def _stamp_of(entry: Any) -> Stamp | None:
    return to_stamp(entry.size, entry.blob_id) if hasattr(entry, "size") else None
