"""Amazon S3 and Google Cloud Storage. Each read is one request, whose response includes the object's version."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.stores.base import (
    CONCURRENCY,
    Answer,
    Entry,
    FsspecStore,
    range_unless_whole,
    time_limit,
    to_stamp,
)


class S3Store(FsspecStore):
    refusal_advice = "Check the AWS credentials; a public bucket needs options = { anon = true }."

    def __init__(self, scheme: str, options: Mapping[str, Any], retry: float) -> None:
        defaults = {"max_pool_connections": CONCURRENCY, "retries": {"total_max_attempts": 1}}
        super().__init__(scheme, {"config_kwargs": defaults, **options}, retry, "s3fs")
        self.fs.retries = 1  # the library's own retries would multiply ours

    def all_files(self, url: str) -> list[Entry]:
        """List the objects page by page, so that a failure repeats only the page that failed."""
        bucket, key, _ = self.fs.split_path(url)
        prefix, found = f"{key}/" if key else "", []
        arguments = {"Bucket": bucket, "Prefix": prefix, **self.fs.req_kw}
        while True:
            page = self.retrying(url, partial(self.fs.call_s3, "list_objects_v2", timeout=time_limit(), **arguments))
            for each in page.get("Contents", []):
                found.append(Entry(each["Key"].removeprefix(prefix), False, to_stamp(each["Size"], each.get("ETag"))))
            if not page.get("IsTruncated"):
                return found
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, url: str, start: int, size: int, expected: Stamp) -> Answer:
        from fsspec.asyn import sync

        async def get() -> Answer:
            bucket, key, _ = self.fs.split_path(url)
            wanted = range_unless_whole(start, size, expected)
            try:
                answer = await self.fs._call_s3("get_object", Bucket=bucket, Key=key, **self.fs.req_kw, **wanted)
            except OSError as error:
                if "InvalidRange" not in str(error.__cause__):
                    raise
                return b"", None  # the object has shrunk
            try:
                stamp = to_stamp(expected.size, answer["ETag"]) if "ETag" in answer else None
                return await answer["Body"].read(), stamp
            finally:
                answer["Body"].close()

        result: Answer = sync(self.fs.loop, get, timeout=time_limit(size))
        return result


class GoogleStore(FsspecStore):
    refusal_advice = 'Check the Google credentials; a public bucket needs options = { token = "anon" }.'
    version_keys = ("generation",)  # the etag also changes when only the object's metadata does

    def __init__(self, scheme: str, options: Mapping[str, Any], retry: float) -> None:
        super().__init__(scheme, options, retry, "gcsfs")

    def all_files(self, url: str) -> list[Entry]:
        return self._entries(url, self.retrying(url, lambda: self.fs.find(f"{url}/", detail=True)).values())

    def read(self, url: str, start: int, size: int, expected: Stamp) -> Answer:
        wanted = range_unless_whole(start, size, expected)
        try:
            headers, data = self.fs.call("GET", self.fs.url(url), headers=wanted, timeout=time_limit(size))
        except Exception as error:
            if getattr(error, "code", None) != 416:
                raise
            return b"", None  # the object has shrunk
        generation = headers.get("x-goog-generation")
        return data, to_stamp(expected.size, generation) if generation else None
