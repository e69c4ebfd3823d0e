"""A worker process for a graph's node. It runs one call at a time until its channel closes."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwell.errors import ConfigError, Error, NodeError, RequestError
from batchwell_workers.graphs import inference
from batchwell_workers.graphs.forms import READERS, WRITERS, write_between
from batchwell_workers.graphs.node import Node
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.messages import Done, Failed, NodeOpened, OpenNode, Payload, Ran, Run, Task
from batchwell_workers.protocol.units import show_size
from batchwell_workers.runtime.channel import WorkerResources
from batchwell_workers.runtime.failures import describe_failure
from batchwell_workers.usercode import code_snapshot, seeding
from batchwell_workers.usercode.library import Library


class NodeWorker:
    def __init__(self, resources: WorkerResources) -> None:
        self._channel, self._status, self._arena = resources.channel, resources.status, memoryview(resources.arena)
        self._library = Library(Path.cwd(), resources.descriptors.pickled_objects)
        self._node: Node | None = None
        self._was_seeded = True

    def run(self) -> None:
        opening = self._channel.receive()
        assert isinstance(opening, OpenNode)
        self._opening = opening
        code_snapshot.sources.update(opening.code)
        self._channel.send(self._describe())
        while True:
            run = self._channel.receive()
            assert isinstance(run, Run)
            self._status.begin(run.number)
            started = time.monotonic()
            self._channel.send(Ran(self._run(run.tasks), time.monotonic() - started))

    def _open(self) -> Node:
        node, opening = Node(self._opening, self._library), self._opening
        if opening.digest not in ("", node.digest):
            raise ConfigError(
                f"{opening.spec.model or 'its code'} has changed since the service started. Put it back, or restart."
            )
        self._node = node
        return node

    def _describe(self) -> NodeOpened | Failed:
        try:
            node = self._open()
        except Error as error:
            return Failed(error.to_wire())
        model = node.model if node.model and not self._opening.spec.call else None
        names = {name: field for field, name in self._opening.spec.fetched.items()} | self._opening.spec.feed
        inputs, outputs = (
            [tensor._replace(name=names.get(tensor.name, tensor.name))._asdict() for tensor in tensors]
            for tensors in ((model.inputs, model.outputs) if model else ([], []))
        )
        return NodeOpened(node.digest, code_snapshot.sources, inputs, outputs)

    def _run(self, tasks: list[Task]) -> list[Done]:
        each: list[Done] = []
        requests, ats, place = [], [], tasks[0].place
        for at, task in enumerate(tasks):
            try:
                requests.append(self._request(task))
            except Error as error:
                each.append(Done(error=error.to_wire()))
            else:
                each.append(_PENDING)
                ats.append(at)
        if self._was_seeded and not place:  # otherwise all workers would draw the same numbers
            seeding.seed_globals(Draws(os.urandom(16)))
        self._was_seeded = bool(place)
        try:
            outputs = (self._node or self._open())(requests, place) if requests else []
        except (Exception, SystemExit) as error:
            if len(requests) > 1:
                return []
            outputs = [error]
        for at, output in zip(ats, outputs, strict=True):
            each[at] = self._done(tasks[at], output)
        return each

    def _request(self, task: Task) -> dict[str, Any]:
        inputs = []
        for payload in task.inputs:
            data = self._arena[payload.offset : payload.offset + payload.size] if payload.data is None else payload.data
            if payload.form == "inference":
                task.envelope = inference.read_envelope(data[: payload.detail])
            inputs.append(READERS[payload.form](data, payload.detail))
        return inputs[0] if len(inputs) == 1 else dict(zip(self._opening.spec.after, inputs, strict=True))

    def _done(self, task: Task, output: Any) -> Done:
        if type(output) is not dict:
            if isinstance(output, BaseException):
                return _failure(output)
            if not isinstance(output, Mapping):
                return _failure(NodeError(f"it returned {output!r:.80}; a node must return a dict."))
        try:
            if form := task.form:
                packed, detail = WRITERS[form](output, (task.detail, task.envelope))
            else:
                (form, packed), detail = write_between(output), None
        except RequestError as error:
            return _failure(error)
        except Exception as error:  # encoding runs the output's own methods, which may raise anything
            return _failure(NodeError(f"its output cannot be sent: {error!s:.500}."))
        if packed.size > (limit := self._opening.message_limit):
            sizes = f"{show_size(packed.size)}, and the limit is {show_size(limit)}, half of the graph's memory"
            return _failure(NodeError(f"its output takes {sizes}. Raise `memory`."))
        if packed.size > task.room:
            return Done(Payload(form, packed.size, packed.join(), detail=detail), envelope=task.envelope)
        packed.write(self._arena, task.offset)
        return Done(Payload(form, packed.size, None, task.offset, task.room, detail=detail), envelope=task.envelope)


_PENDING = Done()


def _failure(error: BaseException) -> Done:
    """Convert an exception into a Done. User code may raise RequestError to blame the request instead of the node."""
    if isinstance(error, RequestError):
        return Done(error=RequestError(str(error)).to_wire())
    message = str(error) if isinstance(error, Error) else f"it failed with {describe_failure(error)}"
    return Done(error=NodeError(message).to_wire())


if __name__ == "__main__":
    NodeWorker(WorkerResources()).run()
