"""Saves a loader's position as a state, and resumes from one after checking that it fits the stream."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from batchwell._loader import frameworks
from batchwell._loader.attributes import LoaderAttributes
from batchwell._loader.cursor import State
from batchwell._loader.sampler_cursor import SamplerCursor
from batchwell._loader.sampler_rules import place_to_resume
from batchwell._loader.sampler_state import SamplerState
from batchwell._transport.remote_stream import TRANSIENT_ERRORS
from batchwell._wire.address import Position
from batchwell._wire.given_ids import MAX_IDS
from batchwell.errors import ConfigError, StreamChanged

log = logging.getLogger("batchwell")

_RISKS = (
    "If samples or weights differ, the rest of this epoch repeats some samples and skips others, samples may cross "
    "between subsets, such as from training to validation, and classes may be renumbered."
)


class CheckpointedLoader(LoaderAttributes):
    """The part of a loader that has `state_dict` and `load_state_dict`."""

    _is_strict = True
    _stop_prefetcher: Callable[[], object]

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batch last yielded, to be saved in a checkpoint.

        Returns:
            A JSON-safe dict of `version`, `fingerprint`, `seed`, `shuffle`, `epoch` and `offset`.
            It is the same on every rank, and can be loaded with any batch size and world size.

            With a sampler, the dict has further keys, and holds the sampler's own `state_dict()` if it has one. It then
            belongs to this rank, and loads only under the same batch size and world size.

        Raises:
            NoAddress: The stream is a generator, which has no position.
        """
        self._counted("save a position")
        if self._sampled:
            return self._sampler_state(self._sampled).to_dict()
        position = self._cursor.position
        return State(self._history.before(position), self._chosen("seed"), self._chosen("shuffle"), position).to_dict()

    def _sampler_state(self, cursor: SamplerCursor) -> SamplerState:
        series, fingerprint = self._series(), self._history.before(cursor.position)
        size = getattr(cursor.sampler, "batch_size", None) if cursor.is_batched else series.batch_size
        size = size if type(size) is int and 0 < size <= MAX_IDS else None
        return SamplerState(fingerprint, series.seed, series.rank, series.world_size, size, cursor.place)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved position. The loader also adopts the state's seed and shuffle setting.

        Args:
            state: A dict that `state_dict` returned.
            strict: Whether to refuse a state that was saved for a stream with another fingerprint. If False, the
                position is applied to this stream with a warning, and an offset past its end moves to the next epoch.
                The loader's own `strict=False` has the same effect. With a sampler, False also admits the state of
                another rank, or of another batch size or world size.

        Raises:
            StreamChanged: `strict` is true, and the stream's data, code or definition has changed before the
                state's position. Changes from that position on need no `strict=False`.
            ConfigError: `state` is malformed, or has a version that this release cannot read. With a sampler, also
                if `strict` is true and the state is of another rank, batch size or world size.
            NoAddress: The stream is a generator, which has no position.
        """
        strict = strict and self._is_strict
        if self._sampled:
            self._load_sampler_state(self._sampled, SamplerState.from_dict(state), strict)
            return
        saved = State.from_dict(state)
        position = saved.position
        is_same = self._check_fingerprint(saved.fingerprint, position, strict)
        if not is_same and position.offset >= self._history.samples_in(position.epoch):
            position = Position(position.epoch + 1, 0)
        if position.offset >= (samples := self._history.samples_in(position.epoch)):
            raise ConfigError(f"the state's offset is {position.offset}, past {samples} samples.")
        self._choices |= {"seed": saved.seed, "shuffle": saved.shuffle}
        is_other_length = samples != self.samples
        self._cursor.load(position)
        self._read_again_from(position)
        if is_other_length:
            frameworks.correct_lightnings_limit(self, self._series().steps)

    def _load_sampler_state(self, cursor: SamplerCursor, saved: SamplerState, strict: bool) -> None:
        self._check_fingerprint(saved.fingerprint, saved.place.position, strict)
        cursor.restore(place_to_resume(saved, self._sampler_state(cursor), strict))
        self._choices["seed"] = saved.seed
        self._read_again_from(cursor.position)

    def _read_again_from(self, position: Position) -> None:
        """Allow the stream to change from `position` on. Prefetched batches would lack such a change, so they go."""
        self._stop_prefetcher()
        self._remote.reached = position

    def _check_fingerprint(self, saved: str, position: Position, strict: bool) -> bool:
        """Return whether a state's fingerprint is the stream's at its position. If not, raise or warn."""
        description = self._describe()
        self._counted("load a position")
        if saved != self._history.before(position) and not self._closed.is_set():
            with contextlib.suppress(*TRANSIENT_ERRORS):  # the state may be from after a reload
                if self._remote.refresh_history(description, Position(0, 0)):
                    self._stop_prefetcher()
        if saved == (ours := self._history.before(position)):
            return True
        difference = (
            f"the state was saved for fingerprint {saved}, but stream {description.name!r} has {ours}: "
            f"{self._history.explain(saved, position)}"
        )
        if strict:
            raise StreamChanged(f"{difference}. Or pass strict=False to take the position in the new stream.")
        log.warning("batchwell: %s. With strict=False the position is taken anyway. %s", difference, _RISKS)
        return False
