"""Trains a tiny text-to-image diffusion model on aspect buckets, with SDXL's size conditions. It needs diffusers.

batchwell serve config/buckets.toml
python examples/diffusion.py [URL]
"""

import sys

import diffusers
import torch

import batchwell

torch.manual_seed(0)
unet = diffusers.UNet2DConditionModel(
    in_channels=3,
    out_channels=3,
    block_out_channels=(32, 32),
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    layers_per_block=1,
    cross_attention_dim=16,
    addition_embed_type="text_time",
    addition_time_embed_dim=8,
    projection_class_embeddings_input_dim=16 + 6 * 8,
)
letters, scheduler = torch.nn.Embedding(256, 16), diffusers.DDPMScheduler()
optimizer = torch.optim.AdamW([*unet.parameters(), *letters.parameters()], 1e-3)


def encode(captions):
    """A stand-in for a text encoder."""
    return letters(torch.tensor([list(caption.encode()[:16].ljust(16)) for caption in captions]))


with batchwell.Loader(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8470", "pictures", output="torch") as loader:
    for epoch in range(8):
        losses = []
        for batch in loader:
            images, text = batch["image"], encode(batch["caption"])  # each batch has its bucket's shape
            shape = torch.tensor(images.shape[-2:]).expand(len(images), 2)
            sizes = torch.cat([batch["original_size"], batch["crop_top_left"], shape], 1)
            noise, steps = torch.randn_like(images), torch.randint(1000, (len(images),))
            conditions = {"text_embeds": text.mean(1), "time_ids": sizes}
            guess = unet(scheduler.add_noise(images, noise, steps), steps, text, added_cond_kwargs=conditions).sample
            losses.append(torch.nn.functional.mse_loss(guess, noise))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {torch.stack(losses).mean().item():.3f}")
