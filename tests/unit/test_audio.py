"""Decoding audio, and the layouts that hold it."""

import gzip
import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soxr

from batchwell import ConfigError, SampleError, StreamChanged
from batchwell_service.config.target import read_target
from batchwell_workers.formats.audio import decode
from batchwell_workers.formats.audio.encoded import Encoded
from batchwell_workers.storage.folders import LocalFolder
from support.audio import FORMATS, clip_folder, decoded, encoded, sound, write
from support.documents import write_lines
from support.inline import Inline
from support.shards import write_tar
from support.web import web_server

ID3 = b"ID3\x04\0\0\0\0\x01\0" + bytes(128)
ID3_AT_END = b"TAG" + bytes(125)


def read(tmp_path, data, **keys):
    """One file's samples, after checking that its header gives their length."""
    write(tmp_path / "a.wav", data)
    (samples,) = Inline("audio", tmp_path / "a.wav", **keys).all()["audio"]
    measured = Inline("audio", tmp_path / "a.wav", stream={"buckets": {"by": "audio", "rows": 1}}, **keys)
    assert measured.plan.scan_result.buckets[0]["edge"] == len(samples)
    return samples


def with_ffmpeg(samples, format, codec, rate=48000, start=0, **options):
    with av.open(file := io.BytesIO(), "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = rate, start
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [
        *((kind, None) for kind in FORMATS),
        ("flac", "PCM_24"),
        *(("wav", s) for s in ("PCM_U8", "PCM_32", "FLOAT", "ULAW")),
    ],
)
def test_samples_equal_soundfiles(tmp_path, kind, subtype):
    data = encoded(sound(), kind, subtype=subtype)
    samples = read(tmp_path, data)
    assert samples.dtype == np.float32 and np.array_equal(samples, decoded(data)) and len(samples) == 8000


def test_channels_are_averaged_kept_or_repeated(tmp_path):
    stereo, mono = encoded(sound(channels=2)), encoded(sound())
    assert np.array_equal(read(tmp_path, stereo), decoded(stereo).mean(1))
    assert np.array_equal(read(tmp_path, stereo, channels=2), decoded(stereo))
    assert np.array_equal(read(tmp_path, mono, channels=2), np.stack([decoded(mono)] * 2, 1))
    assert read(tmp_path, stereo, channels=2, rate=8000).shape == (4000, 2)
    with pytest.raises(SampleError, match="6 channels, and the source has channels = 2"):
        read(tmp_path, encoded(sound(channels=6)), channels=2)


@pytest.mark.parametrize("rate", [22050, 44100, 48000])
def test_a_sweep_does_not_alias(tmp_path, rate):
    time = np.arange(4 * rate) / rate
    sweep = 0.9 * np.sin(2 * np.pi * (rate / 16) * time**2) * np.minimum(1, (4 - time) * 20)  # up to half its rate
    samples = read(tmp_path, encoded(sweep, "wav", rate, "FLOAT"), rate=16000)
    new_time = np.arange(len(samples)) / 16000
    hertz, ideal = rate / 8 * new_time, 0.9 * np.sin(2 * np.pi * (rate / 16) * new_time**2)
    assert np.abs(samples - ideal)[(hertz > 100) & (hertz < 7000)].max() < 2e-3
    assert np.abs(samples[hertz > 8100]).max() < 1e-4  # 80 dB down


def sound_variants():
    wav, flac, mp3 = (encoded(sound(), kind) for kind in ("wav", "flac", "mp3"))
    yield "a WAV from a pipe", wav, patched(patched(wav, 4, b"\xff" * 4), 40, b"\xff" * 4)
    yield "a WAV from SoX's pipe", wav, patched(wav, 40, (0x7FFFF000).to_bytes(4, "little"))
    yield "a WAV with a list at its end", wav, wav + b"LIST\x10\0\0\0INFOISFT\x04\0\0\0abc\0"
    yield "a WAV with a tag", wav, wav + ID3_AT_END
    yield "a FLAC from a pipe", flac, patched(flac, 22, bytes(4))
    yield "a FLAC with a tag before it", flac, ID3 + flac
    yield "a FLAC with a tag after it", flac, flac + ID3_AT_END
    yield "an MP3 with tags", mp3, ID3 + mp3 + ID3_AT_END


@pytest.mark.parametrize(("clean", "data"), [pytest.param(*rest, id=name) for name, *rest in sound_variants()])
def test_files_as_programs_write_them(tmp_path, clean, data):
    assert np.array_equal(read(tmp_path, data), decoded(clean))


def test_an_mp3_that_states_no_length_is_read_to_its_end(tmp_path):
    loud_start = np.concatenate([np.random.default_rng(0).uniform(-1, 1, 8000), np.zeros(48000), sound()])
    with av.open(io.BytesIO(encoded(loud_start, "mp3"))) as container:
        packets = [bytes(packet) for packet in container.demux() if packet.size]
    samples = read(tmp_path, data := b"".join(packets))
    assert len(decoded(data)) < 40000 and len(samples) == 576 * len(packets) and np.abs(samples[-4000:]).max() > 0.3


def damaged_files():
    for kind in FORMATS:
        data = encoded(sound(3), kind)
        yield f"truncated {kind}", data[: len(data) * 2 // 3], "truncated"
    wav, flac, mp3, ogg = (encoded(sound(3), kind) for kind in ("wav", "flac", "mp3", "ogg"))
    yield "no bytes", b"", "the file is empty"
    yield "no samples", encoded(sound(0), "wav"), "the clip is empty"
    yield "only a header", wav[:30], "truncated"
    yield "wav never closed", patched(wav, 40, bytes(4)), "header's length is wrong: it states 0 bytes"
    yield "wav too short", patched(wav, 40, (1000).to_bytes(4, "little")), "states 1,000 bytes of audio, and 96,000"
    yield "wav too long", patched(wav, 40, (10**6).to_bytes(4, "little")), "header's length is wrong"
    yield "flac too short", patched(flac, 22, (8000).to_bytes(4)), "states 0.500 s, and more audio follows"
    yield "flac too long", patched(flac, 22, (64000).to_bytes(4)), "states 4.000 s, and the audio ends at 3.000 s"
    yield "flac of days", patched(flac, 22, b"\xff" * 4), "the limit for a clip"
    yield "flac with a hole", patched(flac, 20000, bytes(500)), "damaged"
    yield "joined wav", wav + wav, "Were files joined"
    yield "joined mp3", mp3 + ID3 + mp3, "Were files joined"
    yield "joined ogg", ogg + encoded(sound(), "ogg"), "several Ogg streams"
    yield "nan", encoded(np.array([0, np.nan] * 9), "wav", subtype="FLOAT"), "NaN"
    yield "m4a", b"\0\0\0\x20ftypM4A " + bytes(99), "MP4, AAC or WebM"
    yield "pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 2\n", "Git LFS pointer"


@pytest.mark.parametrize(("data", "reason"), [pytest.param(*rest, id=name) for name, *rest in damaged_files()])
def test_a_damaged_clip_is_named(tmp_path, data, reason, capfd):
    write(clip_folder(tmp_path, 4) / "no" / "bad.wav", data)
    with pytest.raises(SampleError, match=f"no/bad.wav.*{reason}") as caught:
        Inline("audio", tmp_path).all()
    assert caught.value.file == "no/bad.wav" and "Traceback" not in str(caught.value)
    stream = {"buckets": {"by": "audio", "rows": 5, "edges": [10**6]}, "on_error": "skip"}
    frame = Inline("audio", tmp_path, stream=stream).frame()
    assert "no/bad.wav" not in frame.data["path"] and sum(frame.header["valid"]) == 4
    assert capfd.readouterr().err == ""


def test_mixed_rates_need_the_key_rate(tmp_path):
    for at in range(200):
        write(tmp_path / f"{at}.wav", sound(0.01))
    write(tmp_path / "1.wav", sound(0.01, 8000), 8000)  # not among those that the scan looks at
    with pytest.raises(ConfigError, match="1.wav.*8000 Hz.*16000 Hz. Set `rate`"):
        Inline("audio", tmp_path, stream={"on_error": "skip"}).all()
    with pytest.raises(ConfigError, match="1.wav.*Set `rate`"):
        Inline("audio", tmp_path, stream={"buckets": {"by": "audio", "rows": 4}})
    write(tmp_path / "0.wav", sound(0.01, 44100), 44100)
    with pytest.raises(ConfigError, match="0.wav has 44100 Hz, 3.wav 16000 Hz. Set `rate`"):
        Inline("audio", tmp_path)
    assert set(map(len, Inline("audio", tmp_path, rate=16000).all()["audio"])) == {160}


def test_a_failed_fetch_is_not_taken_for_a_truncated_clip(tmp_path):
    data = encoded(sound(3))

    def fetch(start, size):
        if start > 20000:
            raise ConnectionResetError
        return data[start : start + size]

    with pytest.raises(ConnectionResetError), decode.opened(Encoded(len(data), fetch, 4096)) as file:
        file.read(0, None)
    stream = Inline("audio", write(tmp_path / "a.flac", data), stream={"on_error": "skip"})
    write(tmp_path / "a.flac", sound(2))
    with pytest.raises(StreamChanged):
        stream.all()


def test_class_folders(tmp_path):
    write(clip_folder(tmp_path, 4) / "yes" / "._1.flac", b"")
    (tmp_path / "testing_list.txt").touch(), (tmp_path / "validation_list.txt").touch()
    stream = Inline(None, tmp_path, stream={"weights": "balanced"})
    found = Inline(None, tmp_path).lists()
    assert stream.classes == ["no", "yes"] and set(found) == {"audio", "label", "path"}
    assert (found["label"], found["path"]) == ([0, 0, 1, 1], ["no/0.flac", "no/2.flac", "yes/1.flac", "yes/3.flac"])
    assert Inline("audio", tmp_path, classes=["yes", "no"]).lists()["label"] == [1, 1, 0, 0]
    assert set(Inline(None, tmp_path / "no" / "*.flac").all()) == {"audio", "path"}


def test_a_folder_with_a_table_beside_the_clips_is_still_that_table(tmp_path):
    (clip_folder(tmp_path) / "labels.csv").write_text("a,b\n1,2\n")
    assert Inline(None, tmp_path).lists() == {"a": [1], "b": [2]}


def librispeech(root, ending="\n", encoding="utf-8"):
    for speaker, chapter in ((19, 198), (103, 7)):
        folder = root / str(speaker) / str(chapter)
        for at in range(2):
            write(folder / f"{speaker}-{chapter}-{at:04}.flac", sound(0.1, seed=at))
        lines = [f"{speaker}-{chapter}-{at:04} CAFÉ  {speaker} {at}{ending}" for at in (1, 0)]
        (folder / f"{speaker}-{chapter}.trans.txt").write_bytes("".join(lines).encode(encoding))
    return root


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), (" \r\n\r\n", "utf-8-sig"), ("\r", "utf-16")])
def test_librispeech(tmp_path, ending, encoding):
    stream = Inline(None, librispeech(tmp_path, ending, encoding))
    assert set(stream.all()) == {"audio", "text", "path"} and not stream.notes
    assert stream.all()["text"] == ["CAFÉ  19 0", "CAFÉ  19 1", "CAFÉ  103 0", "CAFÉ  103 1"]
    assert Inline("audio", tmp_path / "19" / "**" / "*").all()["text"] == stream.all()["text"][:2]


def test_transcripts_that_are_missing_changed_or_in_another_encoding(tmp_path):
    with pytest.raises(ConfigError, match="19-198.trans.txt is not UTF-8"):
        Inline("audio", librispeech(tmp_path, encoding="cp1252"))
    assert Inline("audio", tmp_path, encoding="cp1252").all()["text"][0] == "CAFÉ  19 0"
    before = Inline("audio", librispeech(tmp_path)).fingerprint
    (tmp_path / "19/198/19-198.trans.txt").write_text("19-198-0000 A\n19-198-0007 B\n")
    stream = Inline("audio", tmp_path)
    assert stream.fingerprint != before and "1 clip has no transcript" in stream.notes and "0007" in stream.notes
    with pytest.raises(SampleError, match="19-198-0001.flac.*no transcript"):
        stream.all()


SENTENCES = ['"Never closed, he said.', "None", 'She said "yes".']


def common_voice(root):
    for split in ("train", "dev", "validated"):
        lines = ["client_id\tpath\tsentence\tup_votes\tage\tsegment"]
        for at, sentence in enumerate(SENTENCES):
            write(root / "clips" / f"{split}{at}.mp3", sound(0.2 + at / 10, 32000), 32000)
            lines.append(f"c{at}\t{split}{at}.mp3\t{sentence}\t{at}\t\t")
        (root / f"{split}.tsv").write_text("\n".join(lines) + "\n")
    return root


def test_common_voice(tmp_path):
    stream = Inline("audio", common_voice(tmp_path) / "train.tsv", rate=16000)
    found = stream.all()
    assert set(found) == {"audio", "text", "path"} and found["text"] == SENTENCES and not stream.notes
    assert list(map(len, found["audio"])) == [3200, 4800, 6400] and found["path"][0] == "clips/train0.mp3"
    found = Inline("audio", tmp_path, split="dev", fields=["client_id"]).all()
    assert (found["client_id"], found["path"][0]) == (["c0", "c1", "c2"], "clips/dev0.mp3")
    with pytest.raises(ConfigError, match='Common Voice. Choose its part, as in split = "train"'):
        Inline("audio", tmp_path)
    streams = read_target(str(tmp_path)).tables["streams"]
    assert {name: each["source"]["path"] for name, each in streams.items()} == {
        split: f"{tmp_path}/{split}.tsv" for split in ("train", "dev")
    }


def test_a_manifest_from_a_spreadsheet(tmp_path):
    write(tmp_path / "a.wav", sound())
    (tmp_path / "m.tsv").write_bytes('"Path"\t"Sentence"\r\n"a.wav"\t"She said ""yes""."\r\n'.encode("utf-16"))
    assert Inline("audio", tmp_path / "m.tsv").all()["text"] == ['She said "yes".']
    (tmp_path / "metadata.csv").write_text("file_name,words,duration\na.wav,yes,500\n")
    stream = Inline("audio", tmp_path / "metadata.csv")
    assert "`fields` can serve words" in stream.notes and len(stream.all()["audio"][0]) == 8000


def line(name, offset=None, duration=None, **others):
    times = {key: value for key, value in {"offset": offset, "duration": duration}.items() if value is not None}
    return {"audio_filepath": str(name), **times, "text": "a", **others}


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg", "opus", "mp3 with no length", "opus with a late start"])
def test_a_part_equals_that_part_of_the_whole_file(tmp_path, kind):
    samples = sound(6, 48000)
    if kind in FORMATS:
        data = encoded(samples, kind, 48000)
    elif kind.startswith("mp3"):
        data = with_ffmpeg(samples, "mp3", "libmp3lame", write_xing="0")
    else:
        data = with_ffmpeg(samples, "ogg", "libopus", start=4800)
    write(tmp_path / "long.wav", data)
    parts = [(0, 1), (2.25, 0.5), (4.001, 1.5), (5, None), (None, 2)]
    manifest = write_lines(tmp_path / "manifest.json", [line("long.wav", *part) for part in parts])
    whole = decoded(data)
    for (offset, duration), found in zip(parts, Inline("audio", manifest).all()["audio"], strict=True):
        expected = whole[round((offset or 0) * 48000) :][: duration and round(duration * 48000)]
        np.testing.assert_allclose(found, expected, atol=0 if kind in ("wav", "flac") else 1e-3)


def test_only_the_part_is_read_and_only_headers_are_measured(tmp_path, monkeypatch):
    size = write(tmp_path / "long.flac", sound(240)).stat().st_size
    manifest = write_lines(tmp_path / "a.jsonl", [line("long.flac", 200, 1), line(tmp_path / "long.flac", 7, 2.0)])
    with monkeypatch.context() as patch:
        patch.delattr(decode.AudioFile, "read")
        stream = Inline("audio", manifest, stream={"buckets": {"by": "audio", "rows": 2}})
    fetched, usual = [], LocalFolder.read
    monkeypatch.setattr(LocalFolder, "read", lambda self, span: fetched.append(span.size) or usual(self, span))
    assert list(map(len, stream.all()["audio"])) == [16000, 32000] and 0 < sum(fetched) < size / 8


def test_a_rounded_duration_means_the_whole_file(tmp_path):
    write(tmp_path / "a.flac", sound(1.234))
    manifest = write_lines(tmp_path / "a.json", [line("a.flac", None, 1.23), line("a.flac", None, 1.3), line("a.flac")])
    assert set(map(len, Inline("audio", manifest).all()["audio"])) == {19744}


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (line("a.flac", 0.5, 1), "with offset 0.5 and duration 1 it goes past the end of the file, at 1.000 s"),
        (line("a.flac", 7), "with offset 7 it goes past the end"),
        (line("a.flac", None, 3), "with duration 3 it goes past the end"),
        (line("a.flac", -1, 1), "its offset is -1"),
        (line("a.flac", 0.5, 0), "the clip is empty"),
        (line("gone.flac"), "did not exist"),
    ],
)
def test_a_bad_line_of_a_manifest_is_named(tmp_path, odd, reason):
    write(tmp_path / "a.flac", sound(1))
    manifest = write_lines(tmp_path / "m.json", [line("a.flac", 0, 1), line("a.flac", 0, 0.5), odd])
    with pytest.raises(SampleError, match=f"flac, from m.json, line 3.*{reason}"):
        Inline("audio", manifest).all()
    buckets = {"buckets": {"by": "audio", "rows": 3}}
    with pytest.raises(ConfigError, match=f"m.json, line 3.*{reason}"):
        Inline("audio", manifest, stream=buckets)
    assert Inline("audio", manifest, stream=buckets | {"on_error": "skip"}).frame().header["ids"] == [0, 1]


def test_manifests_in_several_folders_with_labels_and_a_root(tmp_path):
    for at, folder in enumerate("ab"):
        write(tmp_path / folder / "x.wav", sound(0.1 + at / 10))
        write_lines(
            tmp_path / folder / "m.jsonl", [{"audio_filepath": "x.wav", "label": folder, "duration": 0.1 + at / 10}]
        )
    assert Inline("audio", tmp_path / "*" / "m.jsonl").all()["path"] == ["a/x.wav", "b/x.wav"]
    stream = Inline("audio", tmp_path / "a" / "m.jsonl", root=str(tmp_path / "b"), classes=["b", "a"])
    assert stream.lists()["label"] == [1] and np.array_equal(
        stream.all()["audio"][0][:9], decoded(encoded(sound(), "wav"))[:9]
    )
    found = Inline("audio", tmp_path / "*" / "m.jsonl", stream={"buckets": {"by": "duration", "budget": 9}}).lists()
    assert (found["label"], found["duration"]) == (["a", "b"], [0.1, 0.2])
    with pytest.raises(ConfigError, match="no clip of 'audio' is found.*Set `root`"):
        Inline("audio", write_lines(tmp_path / "m.json", [line("x.wav")]))
    with pytest.raises(ConfigError, match="no column of audio files.*It has wav"):
        Inline("audio", write_lines(tmp_path / "n.json", [{"wav": "a/x.wav"}]))


@pytest.mark.parametrize("holder", ["parquet", "paths", "tar", "tar.gz", "web folder", "web tar"])
def test_tables_shards_and_servers_give_the_samples_of_a_folder(tmp_path, holder, monkeypatch):
    clips = [encoded(sound(0.1 + at / 20, 22050, at), rate=22050) for at in range(5)]
    for at, clip in enumerate(clips):
        write(tmp_path / "clips" / f"{at}.flac", clip)
    pq.write_table(pa.table({"audio": [{"bytes": clip, "path": "x.flac"} for clip in clips]}), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("audio,n\n" + "".join(f"clips/{at}.flac,{at}\n" for at in range(5)))
    members = {f"{at}.{end}": data for at in range(5) for end, data in (("flac", clips[at]), ("txt", b"a"))}
    write_tar(tmp_path / "a.tar", members)
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress((tmp_path / "a.tar").read_bytes()))
    with web_server(tmp_path) as server:
        path = {"paths": tmp_path / "a.csv", "web folder": f"{server.url}/clips/", "web tar": f"{server.url}/a.tar"}
        keys = {} if holder == "web folder" else {"audio": ["audio"]}
        keys |= {"fields": {"audio": "flac", "text": "txt"}} if "tar" in holder else {}
        with monkeypatch.context() as patch:
            patch.delattr(decode.AudioFile, "read")  # the headers suffice
            buckets = {"buckets": {"by": "audio", "rows": 5}}
            stream = Inline(None, path.get(holder, tmp_path / f"a.{holder}"), stream=buckets, rate=16000, **keys)
        found = stream.all()["audio"]
    assert stream.plan.scan_result.buckets == [{"edge": 4800, "rows": 5, "samples": 5}] and len(found) == 5
    for samples, clip in zip(found, clips, strict=True):
        np.testing.assert_allclose(samples, soxr.resample(decoded(clip), 22050, 16000), atol=1e-6)


def test_audio_in_tables_and_shards_stays_as_stored_unless_it_is_named(tmp_path):
    clip = encoded(sound())
    pq.write_table(pa.table({"audio": [{"bytes": clip, "path": "x.flac"}]}), tmp_path / "a.parquet")
    write_tar(tmp_path / "a.tar", {"0.flac": clip, "0.json": json.dumps({"seconds": 0.5}).encode()})
    for name, field, key in (("a.parquet", "audio/bytes", "audio"), ("a.tar", "flac", "flac")):
        stream = Inline(None, tmp_path / name)
        assert stream.all()[field] == [clip] and f'set audio = ["{key}"]' in stream.notes
        with pytest.raises(ConfigError, match="rate and channels need the fields"):
            Inline(None, tmp_path / name, rate=8000)
        with pytest.raises(ConfigError, match="audio names 'wav', which is no field"):
            Inline(None, tmp_path / name, audio=["wav"])
        with pytest.raises(ConfigError, match=f'name the field, as in audio = ."{key}"'):
            Inline("audio", tmp_path / name)
    buckets = {"buckets": {"by": "json/seconds", "budget": 2}}
    assert Inline(None, tmp_path / "a.tar", stream=buckets, audio=["flac"]).plan.scan_result.buckets[0]["rows"] == 4
