"""`batchwell scale`: change how many replicas a service on Ray has."""

import contextlib
import json
from argparse import Namespace

from batchwell._transport.endpoint import Endpoint, read_body
from batchwell._transport.http_client import HttpClient
from batchwell.errors import RequestError


def run(arguments: Namespace) -> int:
    body = json.dumps({"replicas": arguments.replicas}).encode()
    with contextlib.closing(HttpClient(Endpoint(arguments.url, None, None), 10.0)) as caller:
        try:
            caller.ask("POST", "/v1/replicas", read_body, {}, [body])
        except RequestError as error:
            if error.code == "not_found":
                raise RequestError(
                    f"{arguments.url} has no replicas. Give the address that `serve --ray` printed."
                ) from None
            raise
    return 0
