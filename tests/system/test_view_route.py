"""format=view over HTTP."""

from support.exhibits import exhibit


def test_a_view_checks_its_parameters_and_counts_as_nobodys(serve):
    served, batch = serve({"s": exhibit("Signals")}, workers=1), "/v1/streams/s/batches/1"
    assert [row["id"] for row in served.json(f"{batch}?format=view&row=1&rows=5")["rows"]] == [3]
    assert served.json("/v1/streams/s/batch?format=view&offset=1&part=values&field=meta/serial")["values"] == [
        str(2**63 - 2)
    ]
    for query, message in (
        ("format=view&rows=257", "from 1 to 256"),
        ("format=view&rows=0", "from 1 to 256"),
        ("format=view&row=2", "rows 0 to 1"),
        ("format=view&start=-1", "whole number"),
        ("format=view&part=all", "must be one of"),
        ("format=view&part=values", "needs a field"),
        ("format=view&field=pulse", "takes no field"),
        ("format=view&part=row&rows=2", "rows is for part=rows"),
        ("format=view&part=values&field=%FF%00", "has no field"),
        ("format=view&compress=zstd", "compress is for frames"),
        ("format=json&row=1", "unknown here"),
    ):
        assert message in served.json(f"{batch}?{query}", 400)["error"]["message"], query
    served.post("/v1/streams/s/batch?format=view", {"ids": [1]}, 400)
    assert served.metric("streams/s/batches_served") == served.metric("streams/s/subscriptions") == 0
