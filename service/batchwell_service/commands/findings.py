"""The report that `check` prints for one stream."""

from batchwell.errors import some
from batchwell_service.streams.served_stream import ServedStream


class Findings:
    def __init__(self, stream: ServedStream) -> None:
        self.stream = stream
        self.speed = self.read = self.tokens = ""
        self.problems: list[str] = []
        self.warnings: list[str] = []

    def __str__(self) -> str:
        fields, classes = self.stream.fields or {}, self.stream.plan.scan_result.classes
        lines, width = [self.stream.headline()], max(map(len, fields), default=0)
        for name, field in fields.items():
            shape = "×".join("?" if side is None else str(side) for side in field["shape"])
            lines.append(f"  {name:{width}}  {field['dtype']:8} {shape}".rstrip())
        lines += [f"  classes: {some(classes, 10)}"] if classes else []
        lines += [f"  {line}" for line in [*self.stream.plan.scan_result.summary, *self.tokens.splitlines()]]
        lines += [f"  {label}: {text}" for label, text in (("speed", self.speed), ("read", self.read)) if text]
        lines += [f"  warning: {warning}" for warning in self.warnings]
        lines += ["  problem: " + problem.replace("\n", "\n    ") for problem in self.problems]
        return "\n".join(lines)
