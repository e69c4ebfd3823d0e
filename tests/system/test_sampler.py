"""`loader.sampler`, as loops that were written for a DataLoader use it."""

import pytest

import batchwell
from batchwell import Loader
from support.service import cast


@pytest.fixture(scope="module")
def url():
    with batchwell.serve({"streams": {"default": cast("Numbers", n=40)}}, workers=1) as service:
        yield service.url


@pytest.mark.parametrize(
    ("world_size", "last", "rows"),
    [(1, "keep", 40), (2, "keep", 20), (3, "keep", 14), (1, "pad", 40), (3, "pad", 16), (3, "drop", 8)],
)
def test_its_length_is_the_rows_of_this_rank(url, world_size, last, rows):
    for rank in range(world_size):
        with Loader(url, batch_size=8, rank=rank, world_size=world_size, last=last) as loader:
            assert len(loader.sampler) == sum(len(loader.info.ids) for _ in loader) == rows


def test_it_moves_its_loader_and_needs_no_service_for_that():
    loader = Loader("http://127.0.0.1:1")
    assert loader.sampler
    loader.sampler.set_epoch(3)
    assert loader.sampler.epoch == loader.epoch == 3
