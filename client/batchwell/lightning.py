"""A Lightning callback for a reporter. A loader needs no adapter: pass it to Lightning's Trainer as it is."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from batchwell.loader import Loader
from batchwell.report import Reporter

if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:  # each rejects the other's Callback
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["Report"]


def _through_forward(module: Any, batch: Any) -> tuple[Any, Any]:
    """Return the batch's images and the module's output for them. This is Report's default `predict`."""
    inputs = batch["image"] if isinstance(batch, Mapping) else batch[0] if isinstance(batch, tuple) else batch
    return inputs, module(inputs)


def _logged(trainer: Any) -> dict[str, Any]:
    """Return the values that Lightning's own loggers get now. Its public dicts also hold stale values."""
    return dict(trainer._logger_connector.metrics["log"])


class Report(Callback):  # type: ignore[misc]
    """A Lightning callback that passes what the module logs to a reporter.

    It reports every `log_every_n_steps` steps, and after each training epoch, validation and test. Values that the
    module logs in its own `on_train_epoch_end` are missed, because Lightning calls callbacks first.

    Example::

        trainer = lightning.Trainer(callbacks=[batchwell.lightning.Report(reporter, preview=val_loader)])
        trainer.fit(module, train_loader, val_loader)

    Args:
        reporter: The `batchwell.Reporter` to report to.
        preview: A loader. If given, the reporter also draws the module's output for the first batch, every
            `preview_every` epochs.
        predict: A function `predict(module, batch)` that returns the `(inputs, outputs)` to draw. By default, the
            module is called on the field `image`, or on the first item of a tuple.
    """

    def __init__(
        self,
        reporter: Reporter,
        preview: Loader | None = None,
        predict: Callable[[Any, Any], tuple[Any, Any]] = _through_forward,
    ) -> None:
        self._reporter, self._preview, self._predict = reporter, preview, predict

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Tell the reporter whether a progress bar shares its stdout."""
        self._reporter.after_progress_bar = trainer.progress_bar_callback is not None

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Report the logged values and the loss, every `log_every_n_steps` steps."""
        if (every := trainer.log_every_n_steps) and not (trainer.fit_loop.total_batch_idx + 1) % every:
            values = _logged(trainer)
            if isinstance(outputs, Mapping) and "loss" in outputs and "loss_step" not in values:
                values.setdefault("loss", outputs["loss"] * trainer.accumulate_grad_batches)
            is_known = self._reporter.loader and self._reporter.loader.info
            self._reporter.log(values, step=None if is_known else trainer.global_step)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        """Report the values of a validation or test run, unless it was the sanity check."""
        if not trainer.sanity_checking:
            self._reporter.log(_logged(trainer), epoch=trainer.current_epoch)

    on_test_end = on_validation_end

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Report the epoch's values, and draw a preview if one is due."""
        self._reporter.log(_logged(trainer), epoch=(epoch := trainer.current_epoch))
        if self._preview:
            self._reporter.preview(self._preview, lambda batch: self._run(trainer, module, batch), epoch=epoch)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        """Wait up to 2 s for pending reports to reach the service."""
        self._reporter.flush()

    def _run(self, trainer: Any, module: Any, batch: Any) -> tuple[Any, Any]:
        """Call `predict` in eval mode and without gradients, then restore the modes and torch's random state."""
        modes = [(part, part.training) for part in module.modules()]
        devices = [module.device] if module.device.type == "cuda" else []
        try:
            with torch.no_grad(), torch.random.fork_rng(devices), trainer.precision_plugin.forward_context():
                return self._predict(module.eval(), trainer.strategy.batch_to_device(batch))
        finally:
            for part, was_training in modes:
                part.training = was_training
