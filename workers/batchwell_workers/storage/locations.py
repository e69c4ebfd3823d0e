"""Opening a folder by its path or its URL."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwell_workers.storage.folders import DEFAULT_RETRY, Folder, LocalFolder, is_url


def folder_at(text: str, options: Mapping[str, Any] = {}, retry: float = DEFAULT_RETRY) -> Folder:
    if not is_url(text):
        return LocalFolder(Path(text))
    # Imported here, since threads and TLS would slow the start of every worker.
    from batchwell_workers.storage.remote import RemoteFolder
    from batchwell_workers.storage.stores import open_store

    scheme, _, path = text.partition("://")
    return RemoteFolder(open_store(scheme, options, retry), path, {})
