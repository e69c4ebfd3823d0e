"""Nodes for the tests of graphs. A request says what should go wrong with it, and where."""

import os
import random
import time
from pathlib import Path

import numpy as np

import batchwell


def same(request):
    return request


class SlowToRestart:
    def __init__(self, marker):
        if Path(marker).exists():
            time.sleep(3)
        Path(marker).touch()

    def __call__(self, request):
        return request


class Obeying:
    def __init__(self, name, delay=0.0):
        self.name, self.delay = name, delay

    def __call__(self, given):
        requests = given if isinstance(given, list) else [given]
        answers = [self.obey(request) | {f"{self.name}_batch": len(requests)} for request in requests]
        if self.delay and random.random() < 0.2:
            time.sleep(random.uniform(0, self.delay))
        return answers if isinstance(given, list) else answers[0]

    def obey(self, request):
        order = request.get(self.name)
        if log := request.get("log"):
            with open(log, "a") as file:
                file.write(f"{self.name} {request.get('id')}\n")
            if Path(log).read_text().count(f"{self.name} {request.get('id')}\n") > request.get("times", 10**9):
                order = None
        if order == "raise":
            raise ValueError(f"told to fail on {request.get('id')}")
        if order == "refuse":
            raise batchwell.RequestError("not like that")
        if order == "die":
            os._exit(3)
        if order == "hang":
            time.sleep(1000)
        if order == "gate":
            Path(request["gate"]).read_bytes()  # a named pipe
        if order == "object":
            return {"odd": object()}
        return request | ({"grown": np.zeros(order, np.uint8)} if isinstance(order, int) else {})


def join(inputs):
    return {name: request.get("id") for name, request in inputs.items()} | {"batch": inputs["right"]["right_batch"]}


def scribble(request):
    request["x"] += 1
    return request


def sums(inputs):
    return {name: request["x"].sum() for name, request in inputs.items()}


def kinds(request):
    return {name: type(value).__name__ for name, value in request.items()}


def nothing(request):
    return None


def draw(request):
    return {"drawn": random.random(), "pid": os.getpid()}


def teach(batch):
    if (marker := os.environ.get("DIE_ONCE")) and not os.path.exists(marker) and 7 in batch["id"]:
        Path(marker).touch()
        os._exit(1)
    return {
        "twice": batch["id"] * 2,
        "noise": np.random.random(len(batch["id"])),
        "words": [f"n{id}" for id in batch["id"]],
    }


def one_row(batch):
    return {"id": batch["id"].mean(keepdims=True)}


class Stages:
    def __init__(self, factor):
        self.factor = factor

    def preprocess(self, request):
        return {"x": request["x"] + 1}

    def midprocess(self, request):
        return {"x": request["x"] * self.factor}

    def postprocess(self, result, request):
        return {"x": result["x"], "was": request["x"]}


class AroundModel:
    def preprocess(self, requests):
        return {"x": np.array([[request["a"], request["b"]] for request in requests])}

    def postprocess(self, outputs):
        return [{"sum": float(row[0])} for row in outputs["total"]]


async def waits(request):
    return request


def inflate(request):
    return {"text": "x" * int(request["size"])}
