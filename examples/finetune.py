"""Fine-tunes a tiny language model on packed conversations and then on preference pairs, with TRL.

    batchwell serve config/text.toml
    python examples/finetune.py [URL [FOLDER]]

For a real model, load it and its tokenizer with `from_pretrained`, and give its name as `tokenizer` in the config.
"""

import copy
import sys
from pathlib import Path

import transformers
import trl

import batchwell

url, folder = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8470", sys.argv[2] if sys.argv[2:] else "out"
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(Path(__file__).with_name("data") / "tokenizer")
config = transformers.LlamaConfig(
    vocab_size=384, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)
settings = {"use_cpu": True, "bf16": False, "logging_steps": 10}

with batchwell.Loader(url, "chats") as loader:
    arguments = trl.SFTConfig(f"{folder}/sft", learning_rate=3e-3, num_train_epochs=8, **settings)
    batchwell.trl.SFTTrainer(model, arguments, train_dataset=loader, processing_class=tokenizer).train()

with batchwell.Loader(url, "pairs") as loader:
    arguments = trl.DPOConfig(f"{folder}/dpo", learning_rate=1e-4, num_train_epochs=4, **settings)
    trainer = batchwell.trl.DPOTrainer(
        model, copy.deepcopy(model), arguments, train_dataset=loader, processing_class=tokenizer
    )
    trainer.train()
