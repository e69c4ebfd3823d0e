"""Reading a run's charts, and the batches behind their points."""

import json
from urllib.parse import quote, urlencode

import pytest


def curves(served, run, **query):
    page = json.loads(served.get(f"/v1/runs/{quote(run)}/charts?{urlencode(query)}"), parse_constant=pytest.fail)
    return {curve["metric"]: curve for chart in page["charts"] for curve in chart["curves"]}


def origins(served, run, metric, **query):
    points = [point for line in curves(served, run)[metric]["lines"] for point in line["points"]]
    path = f"/v1/runs/{quote(run)}/batches?"
    return [served.json(path + urlencode({"metric": metric, "point": id, **query})) for _, _, id in points]


def ids_at(served, stream, step, **address):
    """Build a batch again from what a point says of it."""
    route = "batch" if "offset" in address else f"batches/{step}"
    batch = served.json(f"/v1/streams/{stream}/{route}?{urlencode(address | {'rank': 0, 'format': 'json'})}")
    return [row["id"] for row in batch["rows"]]
