"""Fine-tunes a small Whisper on clips with transcripts. It needs the extras `audio` and `text`.

python examples/whisper.py [MODEL]
"""

import sys
import tempfile
from pathlib import Path

import transformers

import batchwell
import batchwell.transformers

name = sys.argv[1] if sys.argv[1:] else "openai/whisper-tiny"
model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
model.freeze_encoder()

with tempfile.TemporaryDirectory() as folder:
    # Whisper's labels start with the language and the task, so the stream gets a tokenizer that has both set.
    transformers.WhisperTokenizer.from_pretrained(name, language="en", task="transcribe").save_pretrained(folder)
    stream = {
        "source": {"type": "audio", "path": str(Path(__file__).parent / "data" / "speech"), "rate": 16000},
        "ops": [
            {"op": "tokenize", "tokenizer": folder, "into": "labels"},
            {"op": "speed"},
            {"op": "log_mel", "seconds": 30, "time_last": True},
            {"op": "spec_augment", "frequency_width": 10, "time_share": 0.05},
            {"op": "pad", "field": "labels", "value": -100},
        ],
        # Whisper pads all audio to 30 s, so only the transcripts differ in length.
        "buckets": {"by": "labels", "rows": 3},
    }

    def without_start_token(batch):
        return batch | {"labels": batch["labels"][:, 1:]}  # the model puts that token in front by itself

    with (
        batchwell.serve({"streams": {"speech": stream}}) as service,
        batchwell.Loader(service.url, transform=without_start_token) as loader,
    ):
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=3, learning_rate=1e-4, logging_strategy="epoch", save_strategy="no"
        )
        batchwell.transformers.Trainer(model, arguments, train_dataset=loader).train()
