"""The remote stores. Each can list files and read a range of one, and `remote.py` does the rest."""

from collections.abc import Mapping
from typing import Any

from batchwell_workers.storage.stores.base import FsspecStore, Store


def open_store(scheme: str, options: Mapping[str, Any], retry: float) -> Store:
    """Return the store for URLs that start with `scheme`. A store's library is imported only when it is needed."""
    if scheme in ("http", "https"):
        from batchwell_workers.storage.stores.web import WebStore

        return WebStore(scheme, options, retry)
    if scheme in ("s3", "s3a"):
        from batchwell_workers.storage.stores.buckets import S3Store

        return S3Store(scheme, options, retry)
    if scheme in ("gs", "gcs"):
        from batchwell_workers.storage.stores.buckets import GoogleStore

        return GoogleStore(scheme, options, retry)
    if scheme == "hf":
        from batchwell_workers.storage.stores.hub import HubStore

        return HubStore(scheme, options, retry)
    return FsspecStore(scheme, options, retry)
