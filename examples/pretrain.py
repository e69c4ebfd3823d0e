"""Pre-trains a tiny language model on packed stories, with a plain loop.

batchwell serve config/text.toml
python examples/pretrain.py [URL]
"""

import sys

import torch
import transformers

import batchwell

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=384, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

with batchwell.Loader(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8470", "stories", output="torch") as loader:
    for epoch in range(8):
        for batch in loader:
            loss = model(**batch, use_cache=False).loss  # with a cache, a row's documents would attend to each other
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.2f}")
    # To resume, also on another number of GPUs, save loader.state_dict() with the model.
