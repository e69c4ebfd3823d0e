"""Every source with every feature: each pair gives what a plain loader leads one to expect, or is refused."""

import itertools
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import batchwell
from batchwell import ConfigError, Loader, NoAddress, SampleError
from batchwell_workers.sources import SOURCES as REGISTERED
from support.audio import clip_folder
from support.documents import write_megatron
from support.inline import photo
from support.service import CAST, Served, cast
from support.shards import encoded, write_tar
from support.video import write_video

DATA = Path(__file__).parents[2] / "examples" / "data"
CROP = [{"op": "random_resized_crop", "size": 16}]
MIXED = {"type": "mix", "streams": {"tar": 1, "table": 2}}

# `{data}` is a folder of sound files, or one in which some are damaged.
SOURCES = {
    "images": ({"path": "{data}/photos/train"}, CROP),
    "arrays": ({"path": "{data}/signals.npz", "window": 8, "stride": 8}, []),
    "hdf5": ({"path": "{data}/rows.h5"}, []),
    "table": ({"path": "{data}/shapes.csv", "fields": {"image": "file"}, "images": ["image"]}, CROP),
    "tar": ({"path": "{data}/a.tar", "fields": {"image": "png"}}, CROP),
    "tokens": ({"type": "tokens", "path": "{data}/tokens.bin", "dtype": "uint16", "length": 50}, []),
    "megatron": ({"path": "{data}/documents.bin"}, []),
    "text": ({"path": "{data}/notes"}, []),
    "packed": ({"path": "{data}/stories"}, [{"op": "tokenize", "tokenizer": "data/tokenizer"}]),
    "frames": ({"type": "frames", "path": "{data}/clips", "window": 2, "masks": "{stem}_mask.png"}, CROP),
    "video": ({"type": "frames", "path": "{data}/videos", "window": 2}, CROP),
    "audio": ({"path": "{data}/sounds"}, [{"op": "time_crop", "seconds": 0.05}]),
    "dataset": (cast("Numbers", n=23)["source"], []),
    "function": ({"type": "function", "call": f"{CAST}:noise", "samples": 21}, []),
    "mix": (MIXED, []),
    "generator": ({"type": "generator", "call": f"{CAST}:count", "args": {"n": 23}}, []),
}
KEYS = {"packed": {"pack": {"length": 128}}}
DAMAGED = {
    "audio",
    "images",
    "table",
    "tar",
    "frames",
}  # the others have no file to damage, so an op refuses some samples
CACHED = {"audio", "images", "table", "tar", "frames", "video", "mix"}  # the others have nothing worth keeping
REFUSED = {
    ("mix", "subset"): (ConfigError, "a mix takes no subset. Set it on its children"),
    ("generator", "subset"): (ConfigError, "a generator takes no subset. It has no index"),
    ("generator", "skip"): (ConfigError, "a generator cannot skip: it has no other sample"),
    ("generator", "resume"): (NoAddress, "its batches have no addresses and go out once, so it cannot save"),
    ("generator", "replicas"): (ConfigError, "each replica would run from its start, so rows would come twice"),
    ("generator", "all_at_once"): (ConfigError, "a generator takes no subset"),
}


def stream(source, is_bad=False, **keys):
    table, ops = SOURCES[source]
    if "path" in table:
        table = table | {"path": table["path"].replace("{data}", "damaged" if is_bad and source in DAMAGED else "data")}
    if is_bad and source not in DAMAGED:
        ops = [{"op": "call", "call": f"{CAST}:refuse_some", "deterministic": True}, *ops]
    return {"source": table, "ops": ops, **KEYS.get(source, {}), **keys}


def variants(source):
    """The streams of one source, by the ends of their names."""
    return {
        "": stream(source),
        ".fails": stream(source, True),
        ".skips": stream(source, True, on_error="skip"),
        ".most": stream(source, subset="0%:70%"),
        ".rest": stream(source, subset="70%:100%"),
        ".all": stream(source, True, on_error="skip", **({} if source == "mix" else {"subset": "0%:90%"})),
    }


def write_data(root, is_damaged):
    shutil.copytree(DATA, root)
    with h5py.File(root / "rows.h5", "w") as file:
        file["x"] = np.arange(66).reshape(22, 3)
    pictures = {f"{at}.png": encoded(photo(seed=at)) for at in range(20)}
    write_tar(root / "a.tar", pictures | ({"3.png": b"", "4.png": b"\x89PNG"} if is_damaged else {}))
    write_megatron(root / "documents", [range(at, 2 * at + 1) for at in range(21)])
    (root / "notes").mkdir()
    for at in range(22):
        (root / "notes" / f"{at}.md").write_text(f"note {at}")
    (root / "videos").mkdir()
    for at in range(3):
        write_video(root / "videos" / f"{at}.mp4", count=7 + at)
    clip_folder(root / "sounds", 21)
    for file in [
        root / "sounds/yes/3.flac",
        *root.glob("photos/train/*/3.png"),
        *root.glob("clips/*/*3.png"),
    ] * is_damaged:
        file.write_bytes(file.read_bytes()[:60])


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """One without the cache, and one with it. A generator runs once, so each feature has one of its own."""
    folder = tmp_path_factory.mktemp("crossing")
    write_data(folder / "data", False)
    write_data(folder / "damaged", True)
    streams = {f"generator.{feature}": stream("generator") for feature in FEATURES}
    for source in SOURCES.keys() - {"generator"}:
        streams |= {source + end: table for end, table in variants(source).items()}
    del streams["mix.most"], streams["mix.rest"], streams["packed.fails"]
    started = [Served(folder, streams, workers=1, cache=size) for size in ("0", "16MiB")]
    yield started
    for served in started:
        served.close()


class Pair:
    def __init__(self, services, source, feature):
        self.plain, self.cached = services
        self.source, self.is_generator = source, source == "generator"
        self.name = f"generator.{feature}" if self.is_generator else source

    def loader(self, end="", url=None, **options):
        if end and (self.is_generator or (self.source, end) == ("mix", ".most")):
            batchwell.serve({"streams": {"s": variants(self.source)[end]}}).close()
        return Loader(url or self.plain.url, self.name + end, **{"batch_size": 6, "transport": "http", **options})

    def steps(self, end="", state=None, **options):
        """To the end of the second epoch: each step's valid rows, and the state after it."""
        with self.loader(end, **options) as loader:
            if self.is_generator:
                return [id for batch in loader for id in batch["id"].tolist()]
            if state:
                loader.load_state_dict(state)
            return [(rows(loader, batch), loader.state_dict()) for _ in range(loader.epoch, 2) for batch in loader]

    def expected(self, end=""):
        return list(range(23)) if self.is_generator and not end else self.steps(end)

    def on_three_ranks(self, end="", **options):
        ranks = [self.steps(end, batch_size=2, rank=rank, world_size=3, **options) for rank in range(3)]
        return [([row for rows, _ in step for row in rows], step[2][1]) for step in zip(*ranks, strict=True)]

    def members(self, end):
        infos = self.infos(end)
        documents = {id for info in infos for row in info.documents or [] for id in row}
        return list(documents) or [id for info in infos for id in info.ids]

    def infos(self, end):
        with self.loader(end) as loader:
            return [loader.info for _ in loader]


def rows(loader, batch):
    fields = batch.values() if isinstance(batch, dict) else [batch]
    return [
        (id, [np.asarray(rows[at]).tobytes() for rows in fields])
        for at, id in enumerate(loader.info.ids)
        if loader.info.valid[at]
    ]


def ranks(pair):
    if not pair.is_generator:
        assert pair.on_three_ranks() == pair.expected()
        return
    with pair.loader(rank=0, world_size=2) as one, pair.loader(rank=1, world_size=2) as other:
        batches = [batch for step in itertools.zip_longest(one, other) for batch in step if batch]
    assert sorted(id for batch in batches for id in batch["id"].tolist()) == pair.expected()


def resume(pair):
    with pair.loader() as loader:
        next(iter(loader))
        state = loader.state_dict()
    assert pair.steps(state=state) == pair.expected()[1:]


def skip(pair):
    if pair.source == "packed":  # a bad document is left out before the rows are made
        assert set() < set(pair.members(".skips")) < set(pair.members(""))
        return
    skipping, plain = pair.infos(".skips"), pair.infos("")
    assert any(info.replaced for info in skipping) and any(any(info.valid) for info in skipping)
    for info, sound in zip(skipping, plain, strict=True):
        assert [at for at, is_valid in enumerate(info.valid) if not is_valid] == info.replaced
        assert [at for at, id in enumerate(info.ids) if id != sound.ids[at]] == info.replaced
    with pytest.raises(SampleError):
        pair.infos(".fails")


def subset(pair):
    most, rest, every = map(pair.members, (".most", ".rest", ""))
    assert len(most) > len(rest) > 0 and len({*most, *rest}) == len(most) + len(rest) and {*most, *rest} <= {*every}


def cache(pair):
    assert pair.steps(url=pair.cached.url) == pair.expected()
    assert bool(pair.cached.metric(f"streams/{pair.name}/cache_hits")) == (pair.source in CACHED)


def replicas(pair):
    assert pair.steps(url=[pair.plain.url, pair.cached.url]) == pair.expected()


def transport(name, **options):
    def check(pair):
        assert pair.steps(transport=name, **options) == pair.expected()

    return check


def all_at_once(pair):
    (_, state), *expected = pair.expected(".all")
    for name in ("http", "ws"):
        url = [pair.plain.url, pair.cached.url]
        assert pair.on_three_ranks(".all", state=state, url=url, transport=name) == expected


FEATURES = {check.__name__: check for check in (ranks, resume, skip, subset, cache, replicas, all_at_once)}
FEATURES |= {"compressed_http": transport("http", compress=True), "ws": transport("ws"), "auto": transport("auto")}


@pytest.mark.parametrize(("source", "feature"), list(itertools.product(SOURCES, FEATURES)))
def test_each_pair_works_or_is_refused(services, source, feature):
    pair = Pair(services, source, feature)
    if (source, feature) in REFUSED:
        kind, reason = REFUSED[source, feature]
        with pytest.raises(kind, match=reason):
            FEATURES[feature](pair)
    else:
        FEATURES[feature](pair)


def test_no_source_is_left_out():
    assert {*REGISTERED, "mix", "generator", "video", "packed"} == set(SOURCES)
