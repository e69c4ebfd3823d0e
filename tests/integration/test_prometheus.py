"""A real Prometheus scrapes the service, with the config, rules and dashboard in config/."""

import json
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path
from urllib.parse import quote, urlencode

from batchwell import Loader
from support.graphs import graph, node
from support.service import cast, eventually, free_port

CONFIG = Path(__file__).parents[2] / "config"
ODD = 'a"b} 1 <i> é'


def test_prometheus_scrapes_it_and_every_query_finds_its_metrics(serve, tmp_path):
    served, port = (
        serve({"s": cast("Numbers")}, graphs={"g": graph(a=node("same"))}, env={"BATCHWELL_TOKEN": "t"}),
        free_port(),
    )
    token = {"Authorization": "Bearer t"}
    served.post(f"/v1/runs/{quote(ODD)}/metrics", {"metric": "\\" + ODD + " loss", "value": 0.5}, headers=token)
    scrape = (CONFIG / "prometheus.yml").read_text().replace("8470", str(served.port)).replace("5s", "1s")
    (tmp_path / "prometheus.yml").write_text(re.sub(r"# (authorization|  credentials)", r"\1", scrape))
    (tmp_path / "batchwell-token").write_text("t\n")
    shutil.copy(CONFIG / "alerts.yml", tmp_path)
    subprocess.run(["promtool", "check", "config", CONFIG / "prometheus.yml"], check=True)

    def ask(route, **query):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/{route}?{urlencode(query)}") as response:
            return json.load(response)["data"]

    flags = [f"--web.listen-address=127.0.0.1:{port}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with (
        subprocess.Popen(["prometheus", *flags], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as prometheus,
        Loader(served.url, token="t") as loader,
    ):
        try:
            next(line for line in prometheus.stderr if "ready to receive" in line)
            next(iter(loader))
            eventually(lambda: ask("query", query="batchwell_trainer_own_wait_ratio")["result"], 60)
            (found,) = ask("query", query="batchwell_run_value")["result"]
            assert (found["metric"]["run"], found["metric"]["metric"], found["value"][1]) == (
                ODD,
                "\\" + ODD + " loss",
                "0.5",
            )
            panels = json.loads((CONFIG / "grafana.json").read_text())["panels"]
            queries = [
                target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]
            ]
            queries += [rule["query"] for rule in ask("rules")["groups"][0]["rules"]]
            assert set(re.findall(r"batchwell_(?!replicas_)\w+", " ".join(queries))) <= set(
                ask("label/__name__/values")
            )
            assert all("result" in ask("query", query=query) for query in queries)
            subprocess.run(
                ["promtool", "check", "metrics"],
                input=served.get("/metrics?format=prometheus", headers=token),
                check=True,
            )
        finally:
            prometheus.kill()


def test_the_alert_for_waiting_trainers_names_the_cause(tmp_path):
    held = [("a", "storage", 1), ("a", "op", 0), ("b", "op", 1), ("c", "trainer", 1)]
    series = [{"series": f'batchwell_held_back{{stream="{s}",by="{by}"}}', "values": f"{v}x9"} for s, by, v in held]
    series += [
        {"series": f'batchwell_trainer_wait_ratio{{stream="{s}"}}', "values": f"{v}x9"}
        for s, v in zip("abc", (0.5, 0.06, 0.5), strict=True)
    ]
    alert = {
        "exp_labels": {"stream": "a", "by": "storage", "severity": "warning"},
        "exp_annotations": {"summary": "Trainers of a wait 50% of their time; the cause is storage"},
    }
    test = {
        "interval": "1m",
        "input_series": series,
        "alert_rule_test": [{"eval_time": "8m", "alertname": "BatchwellTrainersWait", "exp_alerts": [alert]}],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(CONFIG / "alerts.yml")], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)
