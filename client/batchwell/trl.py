"""Subclasses of TRL's SFTTrainer and DPOTrainer that accept loaders in place of data sets."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import datasets
import numpy as np
import trl

from batchwell.errors import ConfigError, some
from batchwell.loader import Loader
from batchwell.transformers import Trainer

__all__ = ["DPOTrainer", "SFTTrainer"]

_IGNORED = -100


class _TakesLoaders(Trainer):
    """Hides loaders from TRL's constructor, which inspects and prepares its data sets."""

    # TRL's settings that only its own preparation obeys, with what to do on the stream instead.
    _NOT_APPLIED: ClassVar[dict[str, str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        theirs = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("trl."))
        given = inspect.signature(theirs).bind(*args, **kwargs).arguments
        self._stand_ins: list[tuple[Any, Loader]] = []
        hidden = {name: self._hidden(given[name]) for name in ("train_dataset", "eval_dataset") if name in given}
        for name, fix in self._NOT_APPLIED.items() if isinstance(given.get("train_dataset"), Loader) else ():
            if given.get(name) or getattr(given.get("args"), name, None):
                raise ConfigError(f"{name} is set, but TRL does not prepare a loader's batches. {fix}")
        super().__init__(**given | hidden)
        self.train_dataset: Any = self._restored(self.train_dataset)
        self.eval_dataset: Any = self._restored(self.eval_dataset)

    def _hidden(self, data: Any) -> Any:
        if type(data) is dict:
            return {name: self._hidden(each) for name, each in data.items()}
        if isinstance(data, Loader):
            self._stand_ins.append((datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]}), data))
            return self._stand_ins[-1][0]
        return data

    def _restored(self, data: Any) -> Any:
        if type(data) is dict:
            return {name: self._restored(each) for name, each in data.items()}
        return next((loader for stand_in, loader in self._stand_ins if stand_in is data), data)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        is_loader = isinstance(self._restored(dataset), Loader)
        return dataset if is_loader else super()._prepare_dataset(dataset, *args, **kwargs)


def _rows(batch: Mapping[str, Any], field: str, fix: str) -> list[list[int]]:
    if field not in batch or isinstance(batch[field][0], str | list):
        raise ConfigError(f"the batch has no token ids in {field!r}. Its fields are {some(list(batch), 10)}. {fix}")
    if f"{field}_length" in batch:
        raise ConfigError(f"field {field!r} is padded already, and TRL pads batches itself. Remove the `pad` op.")
    return [row.tolist() for row in batch[field]]


class SFTTrainer(_TakesLoaders, trl.SFTTrainer):  # type: ignore[misc]
    """A `trl.SFTTrainer` whose data sets may be loaders, as in `batchwell.transformers.Trainer`.

    The stream does the tokenizing, with the op `tokenize` or `chat`. Its rows may be packed, or of any lengths, which
    TRL then pads. `max_length` does not apply.

    Example::

        with batchwell.Loader(url, "train") as loader:
            batchwell.trl.SFTTrainer(model, trl.SFTConfig("out"), train_dataset=loader).train()

    Args:
        *args, **kwargs: The arguments of `trl.SFTTrainer`.

    Raises:
        ConfigError: An argument asks TRL to prepare the data, such as `packing` or `assistant_only_loss`. Also as
            `batchwell.transformers.Trainer` does.
    """

    _NOT_APPLIED: ClassVar[dict[str, str]] = {
        "packing": "Leave it out, and set `pack` on the stream.",
        "assistant_only_loss": "Leave it out: the op `chat` gives such labels.",
        "completion_only_loss": "Leave it out: the op `tokenize` gives such labels, with `prompt`.",
        "formatting_func": "Make it a `call` op of the stream.",
    }

    def _model_inputs(self, batch: Mapping[str, Any], is_packed: bool) -> dict[str, Any]:
        if is_packed:
            return self._packed_inputs({name: batch[name] for name in ("input_ids", "position_ids", "labels")})
        if "attention_mask" in batch and "labels" in batch:  # the stream has padded it
            return {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
        fix = "Give the stream the op `tokenize` or `chat`."
        ids = _rows(batch, "input_ids", fix)
        labels = _rows(batch, "labels", fix) if "labels" in batch else ids
        for mask in (_rows(batch, name, fix) for name in ("completion_mask", "assistant_masks") if name in batch):
            labels = [np.where(kept, row, _IGNORED).tolist() for row, kept in zip(labels, mask, strict=True)]
        return dict(self.data_collator([{"input_ids": i, "labels": own} for i, own in zip(ids, labels, strict=True)]))


class DPOTrainer(_TakesLoaders, trl.DPOTrainer):  # type: ignore[misc]
    """A `trl.DPOTrainer` whose data sets may be loaders, as in `batchwell.transformers.Trainer`.

    The stream gives each pair as `chosen_ids` and `rejected_ids`, from two `tokenize` ops with `prompt` or from two
    `chat` ops. Data that TRL has tokenized, with `prompt_ids`, works too. TRL pads the rows, and cuts them at its
    `max_length`.

    Example::

        with batchwell.Loader(url, "pairs") as loader:
            batchwell.trl.DPOTrainer(model, args=trl.DPOConfig("out"), train_dataset=loader).train()

    Args:
        *args, **kwargs: The arguments of `trl.DPOTrainer`.

    Raises:
        ConfigError: `precompute_ref_log_probs` is set. Also as `batchwell.transformers.Trainer` does.
    """

    _NOT_APPLIED: ClassVar[dict[str, str]] = {"precompute_ref_log_probs": "Leave it out."}

    def _model_inputs(self, batch: Mapping[str, Any], is_packed: bool) -> dict[str, Any]:
        fix = 'Give the stream two `chat` ops, or two `tokenize` ops with `prompt`, with into = "chosen_ids" and so on.'
        chosen, rejected = (_rows(batch, name, fix) for name in ("chosen_ids", "rejected_ids"))
        if "prompt_ids" in batch and "chosen_ids_labels" not in batch:
            prompts, sizes = _rows(batch, "prompt_ids", fix), [0] * len(chosen)
        else:
            sizes = list(map(_prompt_size, chosen, rejected, _rows(batch, "chosen_ids_labels", fix)))
            prompts = [ids[:size] for ids, size in zip(chosen, sizes, strict=True)]
        examples = [
            {"prompt_ids": prompt, "chosen_ids": good[size:], "rejected_ids": bad[size:]}
            for prompt, good, bad, size in zip(prompts, chosen, rejected, sizes, strict=True)
        ]
        return dict(self.data_collator(examples))


def _prompt_size(chosen: list[int], rejected: list[int], labels: list[int]) -> int:
    """Count the tokens before the answer in which a pair first differs. Earlier turns belong to the prompt."""
    last_labelled = max((at for at, label in enumerate(labels) if label != _IGNORED), default=len(labels))
    pairs = enumerate(zip(chosen, rejected, strict=False))
    size = min(next((at for at, (good, bad) in pairs if good != bad), len(rejected)), last_labelled)
    while size and labels[size - 1] != _IGNORED:
        size -= 1
    return size
