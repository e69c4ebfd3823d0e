"""With no Docker engine: Compose itself resolves the file, and its commands and configs run as plain processes."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import yaml

from support.inline import photo_folder
from support.service import eventually, free_port

ROOT = Path(__file__).parents[2]
COMPOSE = shutil.which("docker-compose") or ROOT / ".venv" / "programs" / "bin" / "docker-compose"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE_VARIABLES = dict(re.findall(r"(BATCHWELL_\w+)=(\S+)", DOCKERFILE))
HEALTH_CHECK = json.loads(re.search(r"HEALTHCHECK .*? CMD (.*)", DOCKERFILE)[1])


def resolved(*words, **variables):
    command = [COMPOSE, "--file", ROOT / "docker-compose.yml", *words, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


class Host(contextlib.ExitStack):
    """Stands in for the engine: mounts become this machine's paths, and names and ports loopback's."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.port = folder, str(free_port())

    def here(self, text, mounts):
        text = (
            text.replace("batchwell:8470", "127.0.0.1:8470").replace("8470", self.port).replace("0.0.0.0", "127.0.0.1")
        )
        return re.sub(f"(?<![^=])({'|'.join(mounts)})", lambda match: str(mounts[match[1]]), text)

    def start(self, command, variables, mounts, **options):
        mounts = {"/state": self.folder, **mounts}
        environment = os.environ | {
            key: self.here(value, mounts) for key, value in (IMAGE_VARIABLES | variables).items()
        }
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        process = self.enter_context(
            subprocess.Popen([self.here(word, mounts) for word in command], env=environment, **options)
        )
        self.callback(process.terminate)
        return process

    def run(self, service, **options):
        mounts = {
            v["target"]: v["source"] if v["type"] == "bind" else self.folder / v["source"] for v in service["volumes"]
        }
        return self.start(service["command"], service.get("environment", {}), mounts, **options)

    def is_healthy(self):
        return not self.start(HEALTH_CHECK, {}, {}, stderr=subprocess.DEVNULL).wait()


def test_the_stack_serves_trains_and_is_scraped(tmp_path):
    assert set(resolved()["services"]) == {"batchwell", "trainer"}
    stack = resolved("--profile", "monitoring", BATCHWELL_TOKEN="secret")
    services, configs = stack["services"], {name: config["content"] for name, config in stack["configs"].items()}
    assert all(port["host_ip"] == "127.0.0.1" for service in services.values() for port in service.get("ports", []))
    assert all(
        Path(v["source"]).exists() for service in services.values() for v in service["volumes"] if v["type"] == "bind"
    )
    assert yaml.safe_load(configs["dashboards"])["providers"][0]["options"]["path"] == os.path.dirname(
        services["grafana"]["volumes"][0]["target"]
    )
    assert yaml.safe_load(configs["source"])["datasources"][0]["url"] == "http://prometheus:9090"
    with Host(tmp_path) as host:
        assert not host.is_healthy()
        host.run(services["batchwell"])
        eventually(host.is_healthy)
        trainer = host.run(services["trainer"], stdout=subprocess.PIPE)
        losses = [json.loads(line)["value"] for line in trainer.stdout]
        assert trainer.wait() == 0 and len(losses) == 20 and len(list(tmp_path.glob("state/runs/*/metrics.jsonl"))) == 1

        (folder := tmp_path / "etc").mkdir()
        for config in services["prometheus"]["configs"]:
            (folder / Path(config["target"]).name).write_text(host.here(configs[config["source"]], {"/none": ""}))
        alerts = services["prometheus"]["volumes"][0]
        shutil.copy(alerts["source"], folder / Path(alerts["target"]).name)
        address, mounts = f"127.0.0.1:{free_port()}", {"/etc/batchwell": folder, "/prometheus": tmp_path / "metrics"}
        host.start(["prometheus", *services["prometheus"]["command"], f"--web.listen-address={address}"], {}, mounts)

        def scraped():
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen(f"http://{address}/api/v1/query?query=batchwell_run_value") as answer,
            ):
                return json.load(answer)["data"]["result"]

        assert float(eventually(scraped, 60)[0]["value"][1]) == losses[-1]


def test_the_pod_serves_a_mounted_folder_and_passes_its_probes(tmp_path):
    mounted = resolved(DATA=str(photos := photo_folder(tmp_path / "photos")))["services"]["batchwell"]["volumes"][0]
    assert (mounted["source"], mounted["target"], mounted["read_only"]) == (str(photos), "/data", True)
    service, pods = yaml.safe_load_all((ROOT / "config" / "kubernetes.yml").read_text())
    template = pods["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert service["spec"]["selector"] == pods["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    with Host(tmp_path) as host:
        variables = {entry["name"]: "secret" for entry in container["env"]} | {"BATCHWELL_PORT": "tcp://10.0.0.1:80"}
        process = host.start(container["command"], variables, {"/data": photos}, stdout=subprocess.PIPE, text=True)
        url = process.stdout.readline().split()[-1]
        for probe in ("readinessProbe", "livenessProbe"):
            urllib.request.urlopen(url + container[probe]["httpGet"]["path"]).close()
    assert process.returncode == 0 and re.search(r"^USER [1-9]", DOCKERFILE, re.M)
