"""What the service hands to a worker program as it starts it."""

import msgspec


class Descriptors(msgspec.Struct, array_like=True):
    """The file descriptors that a worker inherits from the service."""

    channel: int
    parent_watch: int
    status: int
    arena: int
    index: int | None
    pickled_objects: int | None
    cache: int | None

    @property
    def open(self) -> set[int]:
        return {descriptor for descriptor in msgspec.structs.astuple(self) if descriptor is not None}


class Launch(msgspec.Struct):
    """The argument of a worker program. With a `report`, the program is a launcher, which forks the workers."""

    workers: dict[int, Descriptors]  # by each one's number in its pool
    pool_size: int
    calls: list[str] = []  # the user code that the workers will load
    report: int | None = None  # a pipe, to which the launcher writes the workers' process ids
