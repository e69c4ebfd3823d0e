"""Subclasses of Hugging Face's Trainer and Seq2SeqTrainer that accept loaders in place of data sets."""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
import transformers.trainer
from accelerate.utils import recursively_apply

from batchwell._loader.frameworks import BUCKETS_REORDER, SAMPLER_IN_EVALUATION
from batchwell._loader.tensors import to_tensor
from batchwell._wire.address import Position
from batchwell.errors import ConfigError
from batchwell.loader import Loader
from batchwell.packed import flatten_packed

__all__ = ["Seq2SeqTrainer", "Trainer"]

log = logging.getLogger("batchwell")

_SAVED_AS = "batchwell"
_UNSET_BATCH_SIZE = 8  # TrainingArguments' default


class _Batches:
    """Yields a loader's batches as dicts of keyword arguments for a model, which `convert` makes."""

    def __init__(self, loader: Loader, convert: Callable[[Mapping[str, Any], bool], dict[str, Any]]) -> None:
        self.loader, self._convert = loader, convert
        self._latest: Mapping[str, Any] = {}

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.loader:
            if not isinstance(batch, Mapping):
                raise ConfigError("Trainer takes batches that are dicts. Name the fields in an op or a collate_fn.")
            self._latest = batch
            yield self._inputs(batch)

    @property
    def samples(self) -> int:
        """The positions in the latest batch's epoch. After an epoch's last batch, the loader has those of the next."""
        assert self.loader.info
        return self.loader._history.samples_in(self.loader.info.epoch)

    def first_rows(self, count: int) -> dict[str, Any]:
        """Return the arguments for only the first rows of the latest batch."""
        is_single = {name: not isinstance(rows, list) and np.shape(rows) == () for name, rows in self._latest.items()}
        return self._inputs({name: rows if is_single[name] else rows[:count] for name, rows in self._latest.items()})

    def _inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        is_packed = bool(self.loader.info and self.loader.info.documents) and "position_ids" in batch
        inputs = self._convert(batch, is_packed)
        return {name: to_tensor(rows) if isinstance(rows, np.ndarray) else rows for name, rows in inputs.items()}


class _TrainingBatches(_Batches):
    """The batches of a loader without a sampler, in epochs that all have the steps of the stream's first one.

    Trainer plans its schedule, and finds its place in a checkpoint, with one length for all epochs. So where a snapshot
    changes the length, Trainer's epochs run on across the stream's, and no batch is left out.
    """

    _runs_across_epochs = False

    def __len__(self) -> int:
        return self.loader._history.steps_in(self.loader.series, 0)

    def count_updates(self, epochs: float, accumulated: int) -> int | None:
        """Return the optimizer steps for so many of the stream's epochs, or None if Trainer's own count is right."""
        history, series = self.loader._history, self.loader.series
        if (other := history.first_of_other_length(series, 0)) is None or other >= epochs:
            return None
        whole = history.step_of(history.address(series, Position(int(epochs), 0)))
        full, rest = divmod(whole + math.ceil(epochs % 1 * history.steps_in(series, int(epochs))), len(self))
        return full * math.ceil(len(self) / accumulated) + math.ceil(rest / accumulated)

    def set_epoch(self, epoch: int) -> None:
        len(self.loader)  # which finds out whether a reload has changed the epoch's length
        history, series, cursor, steps = self.loader._history, self.loader.series, self.loader._cursor, len(self)
        if (other := history.first_of_other_length(series, 0)) is None:
            self.loader.set_epoch(epoch)
            return
        if not self._runs_across_epochs:
            self._runs_across_epochs = True
            log.warning(
                "batchwell: the stream has %d steps in epoch %d, but Trainer counts %d in every epoch. So that no "
                "batch is left out, Trainer's epochs run across the stream's from there on.",
                history.steps_in(series, other),
                other,
                steps,
            )
        position = cursor.position
        if history.step_of(history.address(series, position)) // steps != epoch:
            position = history.address_of(series, epoch * steps).position
        cursor.load(position)  # also if it stays, or the next loop would pass over the rest of the stream's epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield from super().__iter__()
        while self._runs_across_epochs:  # Trainer takes only as many batches as it counts
            yield from super().__iter__()


def _keep_loaders_from_being_skipped() -> None:
    """Patch Accelerate's `skip_first_batches`, as Trainer sees it, to leave an already resumed loader alone.

    Up to version 5.24, Trainer calls that function when it resumes, and has no method to override instead.
    """
    skip_first_batches = transformers.trainer.skip_first_batches

    def skip_unless_resumed(dataloader: Any, num_batches: int = 0) -> Any:
        return dataloader if isinstance(dataloader, _Batches) else skip_first_batches(dataloader, num_batches)

    transformers.trainer.skip_first_batches = skip_unless_resumed


if not hasattr(transformers.Trainer, "get_resumed_dataloader") and hasattr(transformers.trainer, "skip_first_batches"):
    _keep_loaders_from_being_skipped()


class _Position(transformers.TrainerCallback):  # type: ignore[misc]
    """A callback that saves the loader's state in trainer_state.json, and restores it on a resume."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def _shape(self, args: Any) -> list[int]:
        return [self._loader.series.span, args.gradient_accumulation_steps]

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not state.global_step or args.ignore_data_skip:
            return
        saved = state.stateful_callbacks.get(_SAVED_AS, {})
        if saved.get("shape") != self._shape(args):
            raise ConfigError(
                f"the checkpoint's [batch size over all ranks, gradient_accumulation_steps] is {saved.get('shape')}, "
                f"and now it is {self._shape(args)}. Trainer counts its place in steps, so it would skip or repeat "
                "samples. Resume with the same, or set ignore_data_skip=True to begin an epoch afresh."
            )
        self._loader.load_state_dict(saved["state"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks[_SAVED_AS] = {"shape": self._shape(args), "state": self._loader.state_dict()}


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose `train_dataset`, `eval_dataset` and `test_dataset` may be loaders.

    A loader's batches must be dicts, and its batch size replaces the one in TrainingArguments. As usual, `label`
    becomes `labels`, and fields that the model does not take are dropped. Checkpoints hold the loader's position, so a
    resume replays no batches. Packed rows are given to the model so that their documents do not attend to each other.

    Example::

        with batchwell.local(dataset, 16, collate_fn=collator) as loader:
            batchwell.transformers.Trainer(model, training_args, train_dataset=loader).train()

    Args:
        *args, **kwargs: The arguments of `transformers.Trainer`. Give a collator to the loader, not as `data_collator`.

    Raises:
        ConfigError: When training or evaluation starts, if TrainingArguments sets a conflicting batch size, or if
            `data_collator` is set. Also on a resume with another global batch size or gradient accumulation.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._has_collator = kwargs.get("data_collator") is not None or (len(args) > 2 and args[2] is not None)
        self._asked: dict[str, int] = {}
        super().__init__(*args, **kwargs)
        self._evaluated: _Batches | None = None
        self._has_told_of_packing = False

    def _adopt_batch_size(self, key: str, loader: Loader) -> None:
        """Set the training argument `key` to the loader's batch size. Refuse a conflicting size or a collator."""
        asked = self._asked.setdefault(key, getattr(self.args, key))
        size = loader.batch_size or 1  # where sizes differ, Trainer counts each batch as one item
        if asked not in (_UNSET_BATCH_SIZE, size):
            theirs = f"batch_size is {size}" if loader.batch_size else "buckets or batch_sampler size each batch"
            raise ConfigError(f"{key} is {asked}, and the loader's {theirs}. Set only one.")
        if self._has_collator:
            raise ConfigError("a loader's batches are collated already. Give data_collator to it, as collate_fn.")
        setattr(self.args, key, size)

    def _model_inputs(self, batch: Mapping[str, Any], is_packed: bool) -> dict[str, Any]:
        """Return the keyword arguments that the model gets for a batch."""
        self._set_signature_columns_if_needed()
        columns = self._signature_columns
        kept = {name: rows for name, rows in batch.items() if name in columns or not self.args.remove_unused_columns}
        # `label` becomes `labels`, as with Trainer's own collators, unless the model wants neither or just that.
        wanted = "label" if "label" in self.label_names else "labels" if {"labels", "kwargs"} & {*columns} else None
        if (label := kept.pop("label", None)) is not None and wanted:
            kept.setdefault(wanted, label)
        return self._packed_inputs(kept | {"position_ids": batch["position_ids"]}) if is_packed else kept

    def _packed_inputs(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Give packed rows in the form in which transformers keeps their documents apart."""
        model = self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model
        taken = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
        fields.pop("attention_mask", None)  # with a mask or a cache, transformers ignores where the positions restart
        is_decoder = "use_cache" in taken and getattr(model, "can_generate", lambda: True)()
        if not ("position_ids" in taken and is_decoder) and not self._has_told_of_packing:
            self._has_told_of_packing = True
            log.warning(
                "batchwell: %s is no decoder that takes position_ids and use_cache, so the documents in a packed row "
                "may attend to each other.",
                type(model).__name__,
            )
        if "position_ids" not in taken:
            del fields["position_ids"]
        elif "flash" in str(getattr(getattr(model, "config", None), "_attn_implementation", "")):
            fields = flatten_packed(fields)
        return fields | {"use_cache": False} if "use_cache" in taken else fields

    def _for_evaluation(self, loader: Loader) -> _Batches:
        if loader._sampled:
            raise ConfigError(SAMPLER_IN_EVALUATION)
        self._adopt_batch_size("per_device_eval_batch_size", loader)
        if loader.samples and loader.series.world_size > 1 and loader.series.last == "keep":
            loader._choices["last"] = "pad"  # Trainer weighs each rank's loss as that of a whole batch
        return _Batches(loader, self._model_inputs)

    def get_train_dataloader(self) -> Any:
        """Return the training batches. Raises ConfigError if the loader's world size is not the data-parallel size."""
        self.remove_callback(_Position)
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_train_dataloader()
        self._adopt_batch_size("per_device_train_batch_size", loader)
        self._train_batch_size = loader.batch_size or 1
        if loader.samples:
            self.add_callback(_Position(loader))
        ranks = (
            self.get_total_train_batch_size(self.args)
            // self._train_batch_size
            // self.args.gradient_accumulation_steps
        )
        if loader.samples and loader.series.world_size != ranks:
            raise ConfigError(
                f"the loader shards for {loader.series.world_size} ranks, and Trainer has {ranks} that take data of "
                "their own. Give the loader the data-parallel rank= and world_size=."
            )
        return (_TrainingBatches if loader.samples and not loader._sampled else _Batches)(loader, self._model_inputs)

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **kwargs: Any) -> Any:
        """Plan the run as usual. `num_train_epochs` counts the epochs of `dataloader`, even of unequal lengths."""
        if isinstance(dataloader, _TrainingBatches) and args.max_steps < 0:
            args = copy.copy(args)
            args.max_steps = dataloader.count_updates(args.num_train_epochs, args.gradient_accumulation_steps) or -1
        return super().set_initial_training_values(args, dataloader, *more, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the batches of `eval_dataset`: a loader, a data set, the name of one, or None for the trainer's."""
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        return self._for_evaluation(given) if isinstance(given, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the batches of `test_dataset`. Raises ConfigError if it is a loader that reorders samples."""
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        if test_dataset.samples and test_dataset.series.shuffle:
            raise ConfigError("predictions from a shuffled loader could not be matched to samples. Pass shuffle=False.")
        if test_dataset.batch_size is None and not test_dataset._sampled:
            raise ConfigError(BUCKETS_REORDER)
        return self._for_evaluation(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the usual evaluation over `dataloader`, and remember its loader for `prediction_step`."""
        self._evaluated = dataloader if isinstance(dataloader, _Batches) else None
        usual_gather: Any = self.gather_function  # type: ignore[has-type]
        if self._evaluated and self._evaluated.loader.batch_size is None:
            self.gather_function = self._gather_unequal
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._evaluated, self.gather_function = None, usual_gather

    def _gather_unequal(self, outputs: Any) -> Any:
        """Join the ranks' outputs where their batches differ in size, and leave out filler batches."""
        assert self._evaluated and self._evaluated.loader.info
        info, series = self._evaluated.loader.info, self._evaluated.loader.series
        is_real = info.offset + series.rank < self._evaluated.samples

        def gather(rows: Any) -> Any:
            counts = self.accelerator.gather(torch.tensor([len(rows) * is_real], device=rows.device)).tolist()
            parts = self.accelerator.gather(self.accelerator.pad_across_processes(rows)).chunk(len(counts))
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        return recursively_apply(gather, outputs)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        """Run the usual prediction step. If the step has filler rows, compute the loss again without them.

        All ranks compute it again, because the model's forward pass may be a collective operation.
        """
        loss, *rest = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        if loss is None or self._evaluated is None:
            return loss, *rest
        if not ((loader := self._evaluated.loader).info and loader.samples):
            return loss, *rest
        if loader.batch_size is None:
            return loss.repeat(len(loader.info.ids)), *rest  # so that the mean weighs each batch by its rows
        if loader.series.last == "pad" and loader.info.offset + loader.series.span > self._evaluated.samples:
            count = max(1, sum(loader.info.valid) + len(loader.info.replaced))
            loss = super().prediction_step(model, self._evaluated.first_rows(count), True)[0]
        return loss, *rest

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip the first `num_batches` of `dataloader`, unless it is a loader, which resumes from its saved state."""
        if isinstance(dataloader, _Batches):
            return dataloader  # _Position restores its position
        return super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: Any) -> Any:
        """Return the number of samples in an epoch of `dataloader`, over all ranks."""
        if not isinstance(dataloader, _Batches):
            return super().num_examples(dataloader)
        return dataloader.loader.samples and dataloader.loader._rows()


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """A `transformers.Seq2SeqTrainer` that accepts loaders in the same way as `batchwell.transformers.Trainer`."""
