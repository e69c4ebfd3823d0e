"""`log_mel` against Whisper's own feature extractor, and the examples of the page on buckets."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

from integration.hub import OFFLINE, WHISPER, folder_of
from support.audio import encoded, sound, write
from support.inline import Inline
from support.service import free_port

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(600)]


@pytest.mark.parametrize("mels", [80, 128])
def test_log_mel_equals_whispers_feature_extractor(tmp_path, mels):
    extractor = transformers.WhisperFeatureExtractor(mels)
    clips = [sound(seconds, seed=at) for at, seconds in enumerate([0.02, 1.2345, 29.97, 29.995, 30])]
    clips += [
        np.zeros(9000, np.float32),
        sound(3) / 1000,
        *Inline("audio", ROOT / "examples/data/speech").all()["audio"],
    ]
    for at, clip in enumerate(clips):
        write(tmp_path / f"{at}.wav", encoded(clip, "wav", subtype="FLOAT"))
    padded = Inline("audio", tmp_path, [{"op": "log_mel", "mels": mels, "seconds": 30, "time_last": True}]).all()
    expected = extractor(clips, sampling_rate=16000, return_attention_mask=True)
    np.testing.assert_allclose(padded["input_features"], expected["input_features"], atol=1e-4, rtol=0)
    assert padded["input_features_length"].tolist() == expected["attention_mask"].sum(1).tolist()
    for clip, found in zip(
        clips, Inline("audio", tmp_path, [{"op": "log_mel", "mels": mels}]).all()["input_features"], strict=True
    ):
        (alone,) = extractor(clip, sampling_rate=16000, padding="longest")["input_features"]
        np.testing.assert_allclose(found.T, alone, atol=1e-4, rtol=0)


def test_labels_equal_those_of_whispers_tokenizer(tmp_path):
    tokenizer = transformers.WhisperTokenizer.from_pretrained(folder_of(WHISPER), language="en", task="transcribe")
    tokenizer.save_pretrained(tmp_path)
    found = Inline(
        "audio", ROOT / "examples/data/speech", [{"op": "tokenize", "tokenizer": str(tmp_path), "into": "labels"}]
    ).lists()
    assert found["labels"] == tokenizer(found["text"]).input_ids
    assert tokenizer.decode(found["labels"][0]).startswith(
        "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>the"
    )


def losses_of(*words):
    environment = os.environ | OFFLINE | {"OMP_NUM_THREADS": "1"}  # other tests run at the same time
    printed = subprocess.check_output([sys.executable, *words], cwd=ROOT, text=True, env=environment)
    return list(map(float, re.findall(r"[ ']loss'?:? '?([\d.]+)", printed)))


def test_whisper_learns():
    losses = losses_of("examples/whisper.py")
    assert len(losses) == 3 and losses[-1] < losses[0] / 2


def test_the_diffusion_model_learns(serve):
    losses = losses_of("examples/diffusion.py", serve(ROOT / "config" / "buckets.toml", workers=1).url)
    assert len(losses) == 8 and losses[-1] < losses[0] / 2


def test_a_run_that_resumes_on_another_number_of_ranks_has_the_same_losses(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    source = {"type": "audio", "path": str(ROOT / "examples/data/speech"), "rate": 16000}
    stream = {"source": source, "ops": [{"op": "pad", "field": "audio"}], "buckets": {"by": "audio", "budget": 100_000}}
    served = serve({"speech": stream}, workers=1)
    assert served.json("/v1/streams/speech")["samples"] % 2  # so that one of two ranks ends an epoch with filler

    def losses(ranks, checkpoint, last_step):
        launch = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {free_port()}".split()
        return losses_of(
            "-m",
            "torch.distributed.run",
            *launch,
            "examples/resume.py",
            tmp_path / checkpoint,
            str(last_step),
            served.url,
        )

    unbroken = losses(1, "unbroken.pt", 10)
    assert len(unbroken) == 10
    assert losses(2, "broken.pt", 5) + losses(1, "broken.pt", 10) == pytest.approx(unbroken, rel=1e-4)
