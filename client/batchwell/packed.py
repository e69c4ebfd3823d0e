"""Helps to give packed rows to a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell.errors import ConfigError

__all__ = ["flatten_packed"]


def flatten_packed(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Join the rows of a packed batch into one, and add the lengths that variable-length attention needs.

    FlashAttention in transformers keeps documents apart only in this form. A row's padding counts as a document.

    Example::

        for batch in batchwell.Loader(url, "train", output="torch", device="cuda"):
            loss = model(**batchwell.flatten_packed(batch), use_cache=False).loss

    Args:
        batch: A batch of a stream with `pack`, of NumPy arrays or of tensors. It is not changed.

    Returns:
        The batch's fields. Those with a value for each token have the shape 1 × (rows × length), and share their memory
        with `batch`. `cu_seq_lens_q` and `cu_seq_lens_k` are int32, with the start of each document and then the total.
        `max_length_q` and `max_length_k` are the length of the longest document, as an int.

    Raises:
        ConfigError: The batch has no `position_ids` with a row for each packed row.
    """
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if positions is None or getattr(positions, "ndim", 0) != 2:
        raise ConfigError("flatten_packed needs a batch with the field position_ids. Set `pack` on the stream.")
    shape, flat = tuple(positions.shape), positions.reshape(-1)
    if hasattr(flat, "new_tensor"):  # a tensor, whose results stay on its device
        edges = (flat == 0).nonzero().reshape(-1)
        edges = edges.new_tensor([*edges.tolist(), len(flat)]).int()
    else:
        edges = np.append(np.flatnonzero(flat == 0), len(flat)).astype(np.int32)
    longest = int((edges[1:] - edges[:-1]).max())
    fields = {
        name: field.reshape(1, -1, *field.shape[2:]) if tuple(getattr(field, "shape", ()))[:2] == shape else field
        for name, field in batch.items()
    }
    return fields | {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
