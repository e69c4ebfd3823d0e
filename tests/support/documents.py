"""Documents of token ids in the files that people have, and an independent check of packed rows."""

import itertools
import json
import struct
from collections import defaultdict

import numpy as np


def random_documents(count, longest, seed=0, vocabulary=50_000):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, vocabulary, length).tolist() for length in rng.integers(1, longest + 1, count)]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_megatron(prefix, documents, dtype="uint16", sentence=None):
    """Write a .bin and an .idx. With `sentence`, each document is stored as sequences of that many tokens."""
    sequences, edges = [], [0]
    for document in map(list, documents):
        step = sentence or len(document) or 1
        sequences += [document[at : at + step] for at in range(0, len(document), step)]
        edges.append(len(sequences))
    lengths = np.array(list(map(len, sequences)), "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"uint16": 8, "int32": 4}[dtype], len(sequences), len(edges))
    prefix.with_suffix(".idx").write_bytes(
        head + lengths.tobytes() + pointers.tobytes() + np.array(edges, "<i8").tobytes()
    )
    np.array([token for sequence in sequences for token in sequence], dtype).tofile(prefix.with_suffix(".bin"))
    return prefix.with_suffix(".bin")


def unpack(fields, documents, name="input_ids", pad=0):
    """Return each document's pieces of the field `name`, by id, after checking every rule for packed rows."""
    pieces = defaultdict(list)
    for at, ids in enumerate(documents):
        tokens, positions, labels = (fields[key][at] for key in ("input_ids", "position_ids", "labels"))
        assert tokens.dtype == positions.dtype == labels.dtype == np.int64
        edges = [*np.flatnonzero(positions == 0).tolist(), len(positions)]
        assert edges[0] == 0 and len(edges) - 1 in (len(ids), len(ids) + 1)
        for number, (start, end) in enumerate(itertools.pairwise(edges)):
            assert positions[start:end].tolist() == list(range(end - start)) and labels[start] == -100
            if number < len(ids):
                pieces[ids[number]].append(fields[name][at][start:end].tolist())
            else:
                assert set(tokens[start:end]) == {pad} and set(labels[start:end]) == {-100}
    return pieces


def joined(frame, name="input_ids", pad=0):
    """Return each document whole, from a frame with all rows in their own order."""
    pieces = unpack(frame.data, frame.header["documents"], name, pad)
    return {id: [token for piece in own for token in piece] for id, own in pieces.items()}
