"""A model behind a URL: another graph, or any server of the Open Inference Protocol."""

import http.client
import json
import os
import re
from typing import Any
from urllib.parse import unquote

from batchwell._transport.endpoint import Endpoint, read_body
from batchwell._transport.http_client import HttpClient
from batchwell.errors import ConfigError, Error, NodeError, RequestError
from batchwell.graph import Graph
from batchwell_workers.graphs import inference
from batchwell_workers.graphs.model import Model, Tensor
from batchwell_workers.graphs.spec import NodeSpec
from batchwell_workers.usercode.context import Context

_URL = re.compile(r"(.*)(/v1/graphs/([^/?#]+)|(/v2/models/[\w.%~-]+(?:/versions/[\w.%~-]+)?)(?:/infer)?)/?", re.A)
_TIMEOUT_SHARE = 0.8  # of the node's timeout: giving up first keeps the worker alive and gives a clearer error


class RemoteModel(Model):
    """A model on another server. It connects at its first request, so that services can start in any order."""

    def __init__(self, spec: NodeSpec, context: Context) -> None:
        super().__init__(spec)
        if not (parts := _URL.fullmatch((spec.url or "").strip())):
            raise ConfigError("url must end in /v1/graphs/NAME for a graph, or in /v2/models/NAME for a model server.")
        token = os.environ.get(spec.token_env, "") if spec.token_env else ""
        if spec.token_env and not token:
            raise ConfigError(
                f"token_env is {spec.token_env!r}, which is not set for workers. They never see BATCHWELL_TOKEN."
            )
        ca, timeout = context.path(spec.ca) if spec.ca else None, spec.timeout_seconds * _TIMEOUT_SHARE
        self._graph = Graph(parts[1], unquote(parts[3]), token=token, timeout=timeout, ca=ca) if parts[3] else None
        self._caller, self._path = HttpClient(Endpoint(parts[1], token, ca), timeout), parts[4]
        self._takes_binary: bool | None = None

    def __call__(self, given: Any) -> Any:
        try:
            if not self._graph and self._takes_binary is None:
                self._fetch_metadata()
            return super().__call__(given)
        except Error as error:
            is_theirs = isinstance(error, RequestError) and error.status in (400, 413)
            raise (RequestError if is_theirs else NodeError)(f"{self.spec.url}: {error}") from None

    def infer(self, tensors: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
        if self._graph:
            return self._graph(tensors)
        body, length = inference.write_request(tensors, outputs, bool(self._takes_binary))
        kind = {"Content-Type": "application/octet-stream", inference.JSON_LENGTH: length}
        headers = kind if length else {"Content-Type": "application/json"}
        return self._caller.ask("POST", f"{self._path}/infer", _read_outputs, headers, body.parts)

    def _fetch_metadata(self) -> None:
        try:
            model, server = (json.loads(self._caller.ask("GET", path, read_body)) for path in (self._path, "/v2"))
            self.inputs, self.outputs = (
                [Tensor(each["name"], each["datatype"], each["shape"]) for each in model.get(key) or []]
                for key in ("inputs", "outputs")
            )
        except RequestError as error:
            raise NodeError(str(error)) from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise NodeError(f"its metadata is not the Open Inference Protocol's: {error!r:.200}") from None
        self.check_names()
        self._takes_binary = "binary_tensor_data" in (server.get("extensions") or [])


def _read_outputs(response: http.client.HTTPResponse) -> dict[str, Any]:
    body = response.read()
    try:
        return inference.read_response(body, int(response.getheader(inference.JSON_LENGTH) or len(body)))
    except RequestError as error:
        raise NodeError(f"its answer is malformed: {error}") from None
