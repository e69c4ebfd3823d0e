"""`batchwell reload`: make a service, or all of its replicas, read the config again."""

import contextlib
import json
import math
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from batchwell._transport.endpoint import Endpoint, read_body
from batchwell._transport.http_client import HttpClient
from batchwell._transport.remote_stream import MAX_REPLICAS, parse_history
from batchwell._wire.history import show
from batchwell.errors import ConfigError, Error, RequestError
from batchwell_service.cluster.agreement import check_agreement
from batchwell_service.runtime.console import plain

_CONNECT_TIME = 10.0


def _ask(url: str, is_dry_run: bool) -> Any:
    """Return one service's answer, or its error. A reload may measure data, so its answer has no time limit."""
    try:
        with contextlib.closing(HttpClient(Endpoint(url, None, None), _CONNECT_TIME, silence=math.inf)) as client:
            return json.loads(client.ask("POST", "/v1/reload" + ("?dry_run=true" if is_dry_run else ""), read_body))
    except Error as error:
        if error.code == "not_found":
            return RequestError(f"{url} has no route to reload by. Upgrade the service, or check the url.", error.code)
        return error


def _ask_all(urls: list[str], is_dry_run: bool) -> dict[str, Any]:
    with ThreadPoolExecutor(len(urls)) as pool:
        answers = dict(zip(urls, pool.map(_ask, urls, [is_dry_run] * len(urls)), strict=True))
    for url, error in answers.items():
        if isinstance(error, Error):
            done = [other for other, answer in answers.items() if not (is_dry_run or isinstance(answer, Error))]
            also = f" {', '.join(done)} did reload, so restart this replica." if done else ""
            error.args = (f"{url}: {error}{also}" if urls[1:] else str(error),)
            raise error
    return answers


def run(arguments: Namespace) -> int:
    urls = list(dict.fromkeys(url for listed in arguments.urls for url in listed.split(",")))
    if len(urls) > MAX_REPLICAS:
        raise ConfigError(f"there are {len(urls)} URLs; the limit is {MAX_REPLICAS}.")
    if urls[1:] or arguments.dry_run:
        check_agreement(answers := _ask_all(urls, is_dry_run=True))
    if not arguments.dry_run:
        answers = _ask_all(urls, is_dry_run=False)
    for name, stream in answers[urls[0]]["streams"].items():
        later = parse_history(stream["history"]).periods[1:] if stream["history"] else ()
        last = f"; its last change is at {show(later[-1].start)}" if later else ""
        print(plain(f"stream {name}: {stream['state']}{last}"))
    if ignored := sorted({key for answer in answers.values() for key in answer["ignored"]}):
        print(plain(f"Ignored until a restart: {', '.join(ignored)}."))
    print("Nothing was changed, since this was a dry run." if arguments.dry_run else "Reloaded.")
    return 0
