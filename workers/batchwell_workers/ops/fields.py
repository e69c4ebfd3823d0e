"""The ops that select and rename a sample's fields."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec

from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.ops.base import LengthLimit, Op
from batchwell_workers.order.rng import Draws


class _FieldsOp(Op, kw_only=True):
    batched: ClassVar[bool] = True
    costly: ClassVar[bool] = False

    def __call__(self, sample: Any, draws: Draws) -> Any:
        return self.apply_batch(sample)


class Select(_FieldsOp, kw_only=True):
    """Keeps the named fields or branches. A tuple stays a tuple, with the kept parts in the order given."""

    fields: Annotated[list[str], msgspec.Meta(min_length=1)]

    def changes(self, field: str) -> bool:
        return field[:1].isdigit()  # the parts of a tuple get other numbers

    def apply_batch(self, columns: Any) -> Any:
        return _keep(columns, [tree.path_to(columns, name) for name in self.fields])


def _keep(node: Any, paths: list[list[Any]]) -> Any:
    if [] in paths:
        return node
    keys = dict.fromkeys(path[0] for path in paths)
    kept = {key: _keep(node[key], [path[1:] for path in paths if path[0] == key]) for key in keys}
    return kept if isinstance(node, Mapping) else tuple(kept.values())


class Rename(_FieldsOp, kw_only=True):
    """Maps old names to new top-level ones. A tuple or a lone array becomes a dict."""

    fields: Annotated[dict[str, str], msgspec.Meta(min_length=1)]

    @property
    def new_fields(self) -> list[str]:
        return list(self.fields.values())

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        display_hints |= {new: display_hints.pop(old) for old, new in self.fields.items() if old in display_hints}

    def renamed(self, name: str) -> str | None:
        old = next((old for old in self.fields if f"{name}/".startswith(f"{old}/")), None)
        return name if old is None else self.fields[old] + name.removeprefix(old)

    def limit_after(self, limit: LengthLimit) -> LengthLimit:
        return limit._replace(field=self.renamed(limit.field) or limit.field)

    def apply_batch(self, columns: Any) -> Any:
        top = columns if isinstance(columns, Mapping | list | tuple) else {tree.LONE: columns}
        top = top if isinstance(top, Mapping) else {str(at): part for at, part in enumerate(top)}
        moves = [(tree.path_to(top, old), new) for old, new in self.fields.items()]
        renamed: dict[Any, Any] = {}
        for key, node in top.items():
            here = [(path, new) for path, new in moves if path[0] == key]
            rest = _without(node, [path[1:] for path, _ in here])
            for name, value in [*((new, tree.get(top, path)) for path, new in here), (key, rest)]:
                if value is not _NOTHING:
                    if name in renamed:
                        raise ConfigError(f"two fields would be named {name!r}. Rename the other too, or drop it.")
                    renamed[name] = value
        return renamed


_NOTHING = object()


def _without(node: Any, paths: list[list[Any]]) -> Any:
    if not paths:
        return node
    if [] in paths:
        return _NOTHING
    children = node.items() if isinstance(node, Mapping) else enumerate(node)
    left = {key: _without(child, [path[1:] for path in paths if path[0] == key]) for key, child in children}
    left = {key: child for key, child in left.items() if child is not _NOTHING}
    if not (left or tree.is_value(node)):
        return _NOTHING
    return tree.like(node, left if isinstance(node, Mapping) else list(left.values()))
