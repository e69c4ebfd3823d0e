"""How far the service sends ahead of a trainer on its own machine."""

from batchwell_service.http.shared_memory import SendWindow


def test_the_window_follows_the_trainers_pace():
    window, now = SendWindow(0.0), 0.0

    def sizes(batches_a_second, round_trips):
        nonlocal now
        found = []
        for _ in range(round_trips):
            while not window.is_full:
                window.unconfirmed += 1
            now += window.unconfirmed / batches_a_second
            window.confirm(now)
            found.append(window.size)
        return found

    assert sizes(1, 3) == [2, 2, 2]
    assert sizes(1024, 9) == [4, 8, 16, 32, 64, 128, 256, 256, 256]
    assert sizes(16, 2) == [4, 4]
