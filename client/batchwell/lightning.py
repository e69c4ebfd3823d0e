"""Lightning takes a bare loader. This is a reporter as its callback."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from batchwell.loader import Loader
from batchwell.report import Reporter

if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:  # each takes only its own callbacks
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["Report"]


def _through_forward(module: Any, batch: Any) -> tuple[Any, Any]:
    inputs = batch["image"] if isinstance(batch, Mapping) else batch[0] if isinstance(batch, tuple) else batch
    return inputs, module(inputs)


def _logged(trainer: Any) -> dict[str, Any]:
    """What Lightning's own loggers get now. Its public dicts also hold whatever earlier loops have left behind."""
    return dict(trainer._logger_connector.metrics["log"])


class Report(Callback):  # type: ignore[misc]
    """Reports what the module logs: every `log_every_n_steps`, and after each epoch, validation and test.

    With `preview`, it shows `predict(module, batch)` for that loader's first batch: by default `forward` of its image.
    """

    def __init__(
        self,
        reporter: Reporter,
        preview: Loader | None = None,
        predict: Callable[[Any, Any], tuple[Any, Any]] = _through_forward,
    ) -> None:
        self._reporter, self._preview, self._predict = reporter, preview, predict

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._reporter.after_progress_bar = trainer.progress_bar_callback is not None

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (every := trainer.log_every_n_steps) and not (trainer.fit_loop.total_batch_idx + 1) % every:
            values = _logged(trainer)
            if isinstance(outputs, Mapping) and "loss" in outputs and "loss_step" not in values:
                values.setdefault("loss", outputs["loss"] * trainer.accumulate_grad_batches)
            is_known = self._reporter.loader and self._reporter.loader.info
            self._reporter.log(values, step=None if is_known else trainer.global_step)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._reporter.log(_logged(trainer), epoch=trainer.current_epoch)

    on_test_end = on_validation_end

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._reporter.log(_logged(trainer), epoch=(epoch := trainer.current_epoch))
        if self._preview:
            self._reporter.preview(self._preview, lambda batch: self._run(trainer, module, batch), epoch=epoch)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._reporter.flush()

    def _run(self, trainer: Any, module: Any, batch: Any) -> tuple[Any, Any]:
        modes = [(part, part.training) for part in module.modules()]
        devices = [module.device] if module.device.type == "cuda" else []
        try:
            with torch.no_grad(), torch.random.fork_rng(devices), trainer.precision_plugin.forward_context():
                return self._predict(module.eval(), trainer.strategy.batch_to_device(batch))
        finally:
            for part, was_training in modes:
                part.training = was_training
