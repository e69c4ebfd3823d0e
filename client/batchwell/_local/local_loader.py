"""`local()`, which replaces a DataLoader with a Loader that reads from a private service."""

import contextlib
import logging
import os
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from batchwell._loader.prefetcher import Prefetcher
from batchwell._local import pickled_objects
from batchwell._local.change_watch import ChangeWatch
from batchwell._local.child_service import Service, show_log_line
from batchwell._local.dataloader_args import translate_dataloader_args, unknown_argument
from batchwell._local.kept_types import PicklingCollate, UnpicklingPresenter, pickling_collate
from batchwell._local.stream_table import ARRAY_KEYS, STREAM_KEYS, as_array, stream_table
from batchwell.errors import ConfigError, some
from batchwell.loader import Loader

log = logging.getLogger("batchwell")


class _Launcher:
    """Starts services for `local()`. Each one gets the script's objects as they are when it starts."""

    def __init__(self, request: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
        self._request, self.objects = request, objects
        self._shown: set[str] = set()

    def start(self) -> Service:
        shown, earlier = self._shown, frozenset(self._shown)

        def show(line: str) -> None:
            if line not in earlier:  # a service started by refresh() repeats its predecessor's log lines
                shown.add(line)
                show_log_line(line)

        arrays = {key: as_array(key, value) for key, value in self.objects.items() if key.startswith(ARRAY_KEYS)}
        if isinstance(collate := self.objects.get("collate"), PicklingCollate):
            collate.note_classes(self.objects)
        with pickled_objects.pack({**self.objects, **arrays}) as file:
            return Service(self._request, file, show)


class LocalLoader(Loader):
    """A `Loader` that owns a private service. Create one with `local()`, not directly.

    The service's workers hold a copy of the data set. Call `refresh` after changing the original.

    Attributes:
        dataset: The data set that `local()` was given.
        service: The private `Service`. None in a pickled copy of the loader, which uses the original's service.
    """

    service: Service | None = None
    _launcher: _Launcher | None = None  # None in a pickled copy, which uses the original's service
    _sends_changes = _has_told_of_objects = _has_told_of_settings = _has_generators_seed = False

    def refresh(self) -> None:
        """Send the workers the current data set, ops, `collate`, `weights` and `subset`.

        A new service replaces the old one, which takes as long as `local()` did and empties the sample cache. The
        loader keeps its position, and all further batches come from the changed objects::

            dataset.transform = larger_crops
            loader.refresh()

        Raises:
            ConfigError: The objects cannot be sent or served, in which case the loader goes on with the earlier ones.
                Also if the loader is closed, or is a pickled copy.
        """
        self._check_open()
        if not self._launcher:
            raise ConfigError("this loader is a copy from another process. Call local() in each process instead.")
        previous, service = self.service, self._launcher.start()
        self._stop_prefetcher()
        if self._prefetcher and self._wait_reporter.pid == os.getpid():
            self._prefetcher.join()
        self._prefetcher, self._description = None, None
        self._remote.endpoint.move_to(service.url)
        self._own(service, self._launcher)
        if previous:
            previous.close()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved position. `Loader.load_state_dict` describes `state`, `strict` and the errors.

        With `persistent_workers=False`, any change to the data set is sent to the workers first.
        """
        if self._sends_changes:  # the state may be that of a data set that has grown
            self._send_changes()
        super().load_state_dict(state, strict)

    def close(self) -> None:
        """Close the loader and stop its private service. `state_dict` still works afterwards."""
        super().close()
        if self.service:
            self.service.close()

    def __getstate__(self) -> dict[str, Any]:
        own = ("_launcher", "_watch", "_sends_changes", "collate_fn")  # plain pickle fails on many a function
        return {name: value for name, value in super().__getstate__().items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch = ChangeWatch({"dataset": self.dataset})

    def _own(self, service: Service, launcher: _Launcher) -> None:
        """Make `service` this loader's service, and start watching for changes to the objects that it was sent."""
        self.service, self._launcher = service, launcher
        weakref.finalize(self, service.close)  # rerunning a notebook cell drops its loader without closing it
        self._watch, self._has_told_of_objects = ChangeWatch(launcher.objects), False

    def _iterate(self) -> Iterator[Prefetcher]:
        self._check_open()
        if self._sends_changes:
            self._send_changes()
        else:
            self._warn_of_objects()
        if not self._has_told_of_settings and (names := self._watch.changed_settings()):
            self._has_told_of_settings = True
            log.warning(
                "batchwell: the script has changed %s since local() was called, which the workers cannot see. If "
                "samples depend on such a value, make it an attribute of the dataset.",
                some(names),
            )
        if self._has_generators_seed and (series := self._series()).world_size > 1 and series.shuffle:
            self._has_generators_seed = False
            log.warning(
                "batchwell: the generator's seed, %d, decides the order that all %d ranks share. Unless it is the same "
                "on every rank, they repeat some samples and skip others. Pass the same seed= to all.",
                series.seed,
                series.world_size,
            )
        yield from super()._iterate()

    def _fetching(self, step: int, any_order: bool = False) -> contextlib.AbstractContextManager[Prefetcher]:  # type: ignore[override]
        self._warn_of_objects()
        return super()._fetching(step, any_order)

    def _send_changes(self) -> None:
        if self._watch.changed_objects():
            if self._watch.can_be_sent:
                self.refresh()
            elif not self._has_told_of_objects:  # may be harmless, as when collate_fn is a trainer's own method
                self._has_told_of_objects = True
                log.warning(
                    "batchwell: what local() was given has changed, and can no longer be pickled, so the workers keep "
                    "it as it was. loader.refresh() names the part that cannot be sent."
                )

    def _warn_of_objects(self) -> None:
        """Warn once if the objects have changed since they were sent to the workers."""
        if self._has_told_of_objects or not self._watch.is_due or not (names := self._watch.changed_objects()):
            return
        self._has_told_of_objects = True
        if not self._launcher:
            fix = "Call local() in each process, and loader.refresh() after a change."
        elif self._sends_changes:
            fix = "The next `for` sends the change, and loader.refresh() does so now."
        else:
            fix = "Call loader.refresh() after a change, or pass persistent_workers=False to send it with each `for`."
        log.warning("batchwell: %s has changed, but the workers have it as it was before. %s", some(names), fix)


_SERVER_KEYS = ("workers", "memory", "cache", "queue", "sample_timeout")


def local(
    dataset: Any,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    sampler: Iterable[int] | None = None,
    batch_sampler: Iterable[Iterable[int]] | None = None,
    num_workers: int | None = None,
    collate_fn: Callable[..., Any] | None = None,
    pin_memory: bool = False,
    drop_last: bool = False,
    timeout: float | None = None,
    worker_init_fn: Callable[[int], object] | None = None,
    multiprocessing_context: Any = None,
    generator: Any = None,
    *,
    ops: Sequence[Mapping[str, Any] | Callable[..., Any]] = (),
    collate: Callable[..., Any] | None = None,
    keep_types: bool = False,
    **options: Any,
) -> LocalLoader:
    """Return a Loader over a Dataset object, as a replacement for a PyTorch DataLoader.

    This starts a private service as a child process, which ends when the loader is closed or the script ends. The
    script needs no `__main__` guard. The workers get a pickled copy of the data set and import its modules afresh. To
    send them a later change, call the loader's `refresh()`.

    Unlike a DataLoader, the loader by default shuffles, has batches of 64, uses all CPUs and gives NumPy arrays.

    Example::

        with batchwell.local(dataset, 64, shuffle=True, num_workers=4, output="torch") as loader:
            for images, labels in loader:
                train_step(images, labels)

    Args:
        dataset: Any object with `__len__` and `__getitem__`.
        batch_size: The rows in a batch, for each rank. Defaults to 64. With `buckets`, leave it out.
        shuffle: Whether each epoch has a new random order. Defaults to True, unless there is a sampler.
        sampler: A PyTorch sampler, or any iterable of ids. It runs in this process, and decides the order and each
            rank's share. With `subset` or `filter`, its ids number the samples that are left.
        batch_sampler: The same for whole batches. It takes the place of `sampler`, `batch_size` and `drop_last`.
        num_workers: The number of worker processes. 0 means one. Defaults to the number of CPUs.
        collate_fn: DataLoader's name for `collate`.
        pin_memory: Whether to put tensors in pinned memory, if CUDA is available. Implies `output="torch"`.
        drop_last: Whether to leave out an epoch's incomplete last step.
        timeout: Seconds to keep retrying when the service is silent. Defaults to 60. A slow batch is not silence.
        worker_init_fn: A function that each worker calls once with its number, before it reads a sample. Seeds that it
            sets do not last, because the global generators are seeded again for each sample.
        multiprocessing_context: Has no effect, since workers are never forked.
        generator: A `torch.Generator`, whose `initial_seed()` becomes the default of `seed`.
        ops: The steps that the workers apply to each sample, in order. Each is a function of a sample, or a dict that
            names a built-in op, such as `{"op": "flip"}`. `{"op": "call", "call": function}` takes further keys.
        collate: A function that makes a batch from a list of samples. By default, samples are stacked.
        keep_types: Whether a batch arrives as the objects that `collate` made, such as `tv_tensors`, Python numbers
            and instances of your own classes, instead of as plain arrays. The default `collate` is then PyTorch's.
        **options: Any of the following.

            - The arguments of `Loader`, except `url`, `stream` and `token`.
            - The server keys `workers`, `memory`, `cache`, `queue` and `sample_timeout`.
            - The stream keys `ragged`, `version`, `deterministic`, `on_error`, `max_bad`, `subset`, `weights`,
                `samples`, `outputs`, `annotations`, `box_format`, `filter`, `pack`, `buckets`, `subset_by`, `exclude`,
                `batch_ops` and `changes`. `weights` may be an array with a number for each sample. `subset` may be an
                array of ids, or a mask with a bool for each sample. `filter` may be a function, and `batch_ops` may
                hold functions of a batch. A change takes the same forms.
                `deterministic=True` marks the data set and all ops as drawing no random numbers, and
                `deterministic="dataset"` only the data set.
            - DataLoader's `prefetch_factor` and `persistent_workers`. With `persistent_workers=False`, each `for` loop
                first sends the workers any change to the data set. `in_order` and `pin_memory_device` have no effect.

    Returns:
        A `LocalLoader`, which is a `Loader` that also has `refresh()`, `dataset` and `service`.

    Raises:
        ConfigError: An argument is unknown or invalid, an object cannot be pickled, or this is Windows.
        ServiceError: The service ended before it was ready.
    """
    _check_dataset(dataset)
    if batch_size is not None and options.get("buckets"):
        raise ConfigError(f"batch_size is {batch_size!r}, but buckets decide the size of a batch. Set `rows` in there.")
    if worker_init_fn is not None and not callable(worker_init_fn):
        raise ConfigError(f"worker_init_fn is {worker_init_fn!r:.80}; it must be a function of a worker's number.")
    has_generators_seed = generator is not None and options.get("seed") is None
    options |= {"batch_size": batch_size, "shuffle": shuffle, "sampler": sampler, "batch_sampler": batch_sampler}
    options |= {"num_workers": num_workers, "pin_memory": pin_memory, "drop_last": drop_last, "timeout": timeout}
    options = translate_dataloader_args(options | {"generator": generator})
    persistent_workers = options.pop("persistent_workers", None)
    collate = collate or collate_fn
    pickling = pickling_collate(collate, options) if keep_types else None
    server = {key: options.pop(key) for key in _SERVER_KEYS if key in options}
    stream = {key: options.pop(key) for key in STREAM_KEYS if key in options}
    stream, objects = stream_table(stream | {"ops": ops}, dataset, pickling or collate)
    if worker_init_fn:
        objects["worker_init_fn"] = worker_init_fn

    token = secrets.token_urlsafe()  # any user of this machine can connect to a loopback port
    _check_options(options)
    private = {"host": "127.0.0.1", "port": 0, "tls_cert": "", "tls_key": ""}
    request = {"config": {"streams": {"default": stream}}, "server": server | private, "token": token}
    launcher = _Launcher(request | {"root": os.getcwd()}, objects)
    service = launcher.start()
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(service)
        loader = LocalLoader(service.url, token=token, **options)
        loader.dataset, loader.collate_fn = dataset, collate
        loader._sends_changes, loader._has_generators_seed = persistent_workers not in (None, True), has_generators_seed
        if pickling:
            loader._present = UnpicklingPresenter(loader._present, pickling)
        if sampled := loader._sampled:
            sampled.generator, sampled.has_persistent_workers = generator, bool(persistent_workers)
            loader._refuse_ids()
        loader._own(service, launcher)
        on_failure.pop_all()
    return loader


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, str | os.PathLike):
        raise ConfigError(f"local() takes a dataset object. For the path {dataset!r}, use batchwell.serve().")
    if type(dataset) is dict and dataset and 0 not in dataset:
        raise ConfigError("the dataset is a dict without the key 0. Save named arrays as a .npz, and serve that.")
    if not (hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")):
        fix = "Serve what can only be iterated as a generator source."
        fix = f"Make one, as {dataset.__name__}(...)." if isinstance(dataset, type) else fix
        fix = "Pass its .dataset." if hasattr(dataset, "dataset") else fix
        raise ConfigError(f"local() needs an object with __len__ and __getitem__, not {dataset!r:.80}. {fix}")


def _check_options(options: Mapping[str, Any]) -> None:
    """Refuse a bad argument before any process is started."""
    known = [*(Loader.__init__.__kwdefaults__ or ()), *_SERVER_KEYS, *STREAM_KEYS]
    known.remove("token")
    for name in options:
        if name not in known:
            raise unknown_argument("local()", name, known)
    Loader("127.0.0.1", **options)
