"""Plans a packed stream's rows during the scan, and reports what is padded, cut or left out."""

import itertools
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted, some
from batchwell_workers.measuring.tokens import LOSS_MASKS, NO_LABEL
from batchwell_workers.order import packing
from batchwell_workers.order.packing import Packing
from batchwell_workers.order.permutation import ORDER_VERSION, Ids
from batchwell_workers.protocol.spec import PackSpec, labels_of
from batchwell_workers.storage import results
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.index import Index, IndexBuilder, Placed
from batchwell_workers.storage.mapped import File
from batchwell_workers.storage.token_store import TokenStore

_STORED_FROM = 50_000  # documents. A smaller plan is quicker to make again than to store
_BLOCK = 1 << 16


class _PlanSummary(msgspec.Struct):
    arrays: list[Placed]
    rows_without_label: int


def scan_packing(
    pack: PackSpec,
    index: IndexBuilder,
    ids: Ids,
    lengths: Array,
    root: Path | None,
    name_of: Callable[[int], str],
    ends: list[int],
) -> int:
    """Plan the rows for these documents, whose tokens the index already locates, and return their number.

    `root` is the folder for results that must not outlive the service, if the stream has one. `ends` has the first
    id after each generation, whose documents are packed among themselves.
    """
    digest = blake2b(ids.astype("<i8", copy=False).data)
    digest.update(lengths.astype("<u4").data)
    index.add_to_fingerprint("pack", digest.digest())
    ids, lengths = _without_misfits(pack, index, ids, lengths, name_of)
    store = TokenStore(index.opened())
    labelled = [part.file.path for part in store.parts if "labels" in part.columns]
    definition = ("pack", ORDER_VERSION, digest.digest(), pack.length, pack.method, pack.overflow, pack.seed, labelled)
    stored = results.Single(index, (*definition, *ends[:-1]), root) if len(ids) >= _STORED_FROM else None
    if not (stored and (found := stored.load())):
        index.progress(f"packing {len(ids):,} documents", 0, None)
        own = ((first <= ids) & (ids < end) for first, end in itertools.pairwise([0, *ends]))
        parts = ((ids[each], lengths[each]) for each in own if each.any()) if ends[1:] else [(ids, lengths)]
        plan = packing.joined([_pack(pack, *part) for part in parts])
        unlabelled = _rows_without_label(plan, store if labelled else None)
        found = stored.load() if stored and stored.save(lambda out: _write(plan, unlabelled, out)) else None
    if found:
        summary = msgspec.msgpack.decode(found[1], type=_PlanSummary)
        index.scan_result.meta["packing"] = msgspec.msgpack.encode((found[0], summary.arrays))
        unlabelled = summary.rows_without_label
    else:
        for name, array in plan._asdict().items():
            index.add(f"packing/{name}", array, in_fingerprint=False)
    rows, tokens = len(load_packing(index.opened()).rows) - 1, int(lengths.sum(dtype=np.int64))
    if unlabelled:
        index.note(f"{unlabelled:,} of its {rows:,} rows have no label. A batch of only such rows has a loss of NaN.")
    index.scan_result.summary += [
        f"tokens: {tokens:,} in {counted(len(ids), 'document')}",
        f"rows: {rows:,} of {pack.length:,} tokens",
        f"padding: {1 - tokens / (rows * pack.length):.2%} ({counted(rows * pack.length - tokens, 'token')})",
        f"rows with no label: {unlabelled:,}",
    ]
    return rows


def _pack(pack: PackSpec, ids: Ids, lengths: Array) -> Packing:
    order = packing.shuffled(np.arange(len(ids)), pack.seed)
    return (packing.fit if pack.method == "fit" else packing.concat)(ids[order], lengths[order], pack.length)


def load_packing(index: Index) -> Packing:
    if "packing" not in index.meta:
        return Packing._make(index[f"packing/{name}"] for name in Packing._fields)
    file, arrays = msgspec.msgpack.decode(index.meta["packing"], type=tuple[File, list[Placed]])
    return Packing._make(np.ndarray(each.shape, each.dtype, file.mapped_entry(), each.offset) for each in arrays)


def note_dropped_fields(pack: PackSpec, index: IndexBuilder, fields: list[str], tokenized: list[str]) -> None:
    """Name those of the samples' `fields` that no row holds. The `tokenized` ones are there as tokens."""
    kept = (pack.field, *pack.carry, *tokenized, "labels", labels_of(pack.field), *LOSS_MASKS)
    used = {name.partition("/")[0] for name in kept}
    if dropped := [name for name in dict.fromkeys([*fields, *index.scan_result.unread]) if name not in used]:
        index.note(f"pack drops the fields {some(dropped, 256)}. `carry` keeps those that have a value for each token.")


def _write(plan: Packing, rows_without_label: int, out: EntryWriter) -> bytes:
    arrays = [Placed(out.write_aligned(array.data), array.dtype.str, list(array.shape)) for array in plan]
    return msgspec.msgpack.encode(_PlanSummary(arrays, rows_without_label))


def _without_misfits(
    pack: PackSpec, index: IndexBuilder, ids: Ids, lengths: Array, name_of: Callable[[int], str]
) -> tuple[Ids, Array]:
    """Leave out empty documents, and apply `overflow` to long ones."""
    is_kept = lengths > 0
    if len(empty := ids[~is_kept]):
        index.note(f"left out {counted(len(empty), 'empty document')}, first {name_of(int(empty[0]))}.")
    if pack.method == "fit" and (is_long := lengths.astype(np.uint32, copy=False) > pack.length).any():
        sizes, first = lengths[is_long].astype(np.int64), name_of(int(ids[is_long][0]))
        what = f"{counted(len(sizes), 'document')} longer than a row of {pack.length:,} tokens"
        if pack.overflow == "error":
            raise ConfigError(
                f"it has {what}. The first is {first}, with {sizes[0]:,} tokens, and the longest has {sizes.max():,}. "
                'Raise the length in pack, or set overflow = "split", "truncate" or "drop" there.'
            )
        lost = {"split": 0, "truncate": int((sizes - pack.length).sum()), "drop": int(sizes.sum())}[pack.overflow]
        done = {"split": "split", "truncate": "truncated", "drop": "dropped"}[pack.overflow]
        index.note(f"{done} {what}, which loses {counted(lost, 'token')}. The first is {first}.")
        index.scan_result.summary.append(f"overflow: {counted(len(sizes), 'document')} {done}, {lost:,} tokens lost")
        is_kept &= ~is_long | (pack.overflow != "drop")
        lengths = np.minimum(lengths, pack.length) if pack.overflow == "truncate" else lengths
    if not is_kept.any():
        raise ConfigError(f"none of its {len(ids):,} documents is left to pack: each is empty, or too long.")
    return (ids, lengths) if is_kept.all() else (ids[is_kept], lengths[is_kept])


def _rows_without_label(plan: Packing, store: TokenStore | None) -> int:
    """Count the rows that a model learns nothing from. A piece's first token never has a label."""
    has_label = plan.lengths > 1
    for start in range(0, len(has_label) if store else 0, _BLOCK):
        documents, starts, lengths = (array[start : start + _BLOCK].astype(np.int64) for array in plan[1:])
        assert store
        for at, codes in enumerate(store.read("labels", documents, starts + 1, lengths - 1), start):
            if codes is not None and len(codes) and codes[-1] == NO_LABEL:
                has_label[at] = (codes != NO_LABEL).any()
    return int(np.count_nonzero(~np.logical_or.reduceat(has_label, plan.rows[:-1])))
