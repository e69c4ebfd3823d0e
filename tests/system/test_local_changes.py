"""What a script changes after `local()` is sent to the workers, or named in a warning."""

import pickle
import threading

import numpy as np
import psutil
import pytest

import batchwell
from batchwell import ConfigError, Reporter
from batchwell._local.change_watch import ChangeWatch
from batchwell_workers.runtime import notes

OPTIONS = {"batch_size": 2, "shuffle": False, "workers": 1}


class Rows:
    offset = 0

    def __init__(self):
        self.values, self.transform = np.arange(4), int

    def __len__(self):
        return len(self.values)

    def __getitem__(self, id):
        notes.add("a note on the data")
        return self.transform(self.values[id]) + self.offset


def epoch(loader):
    return [value for batch in loader for value in batch.tolist()]


@pytest.mark.slow
def test_a_change_is_named_once_and_refresh_sends_it(caplog, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = Rows()
    with batchwell.local(rows, **OPTIONS) as loader, Reporter("r", loader, stdout=False) as reporter:
        assert epoch(loader) == epoch(loader) == [0, 1, 2, 3] and not caplog.records
        reporter.log(loss=1)
        assert reporter.flush(60)
        rows.transform = lambda value: value * 10
        assert epoch(loader) == epoch(loader) == [0, 1, 2, 3]
        (warning,) = caplog.messages
        assert "dataset.transform has changed" in warning and "loader.refresh()" in warning

        batches, previous = iter(loader), loader.service.pid
        assert next(batches).tolist() == [0, 1]
        state = loader.state_dict()
        loader.refresh()
        assert loader.state_dict() == state and not psutil.pid_exists(previous)
        assert epoch(batches) == [20, 30] and epoch(loader) == [0, 10, 20, 30] and len(caplog.records) == 1
        reporter.log(loss=2)
        assert reporter.flush(60) and (tmp_path / "batchwell-runs/r/metrics.jsonl").read_text().count("loss") == 2

        rows.values[0] = 5
        assert loader[0].tolist() == [0, 10] and "dataset has changed" in caplog.messages[1]
    assert not psutil.pid_exists(loader.service.pid) and capsys.readouterr().err.count("a note on the data") == 1


@pytest.mark.slow
def test_without_persistent_workers_each_for_sends_what_has_changed(caplog):
    rows, added = Rows(), [0]
    with batchwell.local(rows, ops=[lambda value: value + added[0]], persistent_workers=False, **OPTIONS) as loader:
        first = loader.service.pid
        assert epoch(loader) == epoch(loader) == [0, 1, 2, 3] and loader.service.pid == first
        added[0] = 100
        assert epoch(loader) == [100, 101, 102, 103]
        rows.values = np.arange(5)
        assert epoch(loader) == [100, 101, 102, 103, 104] and (len(loader), loader.epoch) == (3, 4)
        state = loader.state_dict()
    rows = Rows()
    with batchwell.local(rows, ops=[lambda value: value], persistent_workers=False, **OPTIONS) as resumed:
        rows.values = np.arange(5)
        resumed.load_state_dict(state)
        assert resumed.epoch == 4 and not caplog.records


def test_what_cannot_be_sent_leaves_the_loader_as_it_was(caplog, monkeypatch):
    rows = Rows()
    with batchwell.local(rows, persistent_workers=False, **OPTIONS) as loader:
        rows.lock = threading.Lock()
        assert epoch(loader) == epoch(loader) == [0, 1, 2, 3] and caplog.text.count("can no longer be pickled") == 1
        with pytest.raises(ConfigError, match=r"dataset\.lock \(a lock\) cannot be sent"):
            loader.refresh()
        del rows.lock
        values, rows.values = rows.values, []
        with pytest.raises(ConfigError, match="has 0 samples"):
            epoch(loader)
        rows.values = values
        monkeypatch.setattr(Rows, "offset", 7)
        assert epoch(loader) == epoch(loader) == [0, 1, 2, 3]
        assert caplog.text.count(f"has changed {__name__}.Rows.offset since") == 1


def test_a_pickled_copy_warns_and_cannot_send(caplog):
    with (
        batchwell.local(Rows(), ops=[lambda value: value], **OPTIONS) as loader,
        pickle.loads(pickle.dumps(loader)) as copy,
    ):
        assert epoch(copy) == [0, 1, 2, 3] and not caplog.records
        copy.dataset.transform = float
        assert epoch(copy) == [0, 1, 2, 3] and "Call local() in each process" in caplog.text
        with pytest.raises(ConfigError, match="is a copy"):
            copy.refresh()


@pytest.mark.parametrize("order", ["C", "F"])
def test_one_value_of_a_large_array_counts_and_reading_does_not(order):
    class Held(Rows):  # pickled by value, as a script's classes are
        pass

    rows = Held()
    rows.values, rows.names = np.zeros((1000, 1000), order=order), {"a", "b", "c"}
    rows.strided, rows.inner = rows.values[::2, ::2], Rows()
    watch = ChangeWatch({"dataset": rows})
    assert len(rows) == 1000 and watch.changed_objects() == []
    rows.values[777, 333] = 1
    assert watch.changed_objects() == ["dataset"]
    rows.values[777, 333] = 0
    assert watch.changed_objects() == []
    rows.inner.transform = float
    assert watch.changed_objects() == ["dataset"]
