"""The allocator, the store and the scheduler, with no process, socket or real clock."""

import heapq
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell._wire.address import Address, Position, Series
from batchwell.errors import SampleError
from batchwell_service.memory.arena import Allocator, Lease
from batchwell_service.scheduling.jobs import Account, JobKey, State, Tally
from batchwell_service.scheduling.scheduler import Scheduler


def assert_apart(leases, size):
    ends = [edge for lease in sorted(leases) for edge in (lease.offset, lease.offset + lease.size)]
    assert [0, *ends, size] == sorted([0, *ends, size])


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 99), st.sampled_from("aafs"))))
def test_the_arena_ends_wholly_free_after_any_sizes(actions):
    allocator, held = Allocator(8192), []
    for size, which, action in actions:
        if action == "a" and (lease := allocator.allocate(size)):
            assert lease.size >= size and lease.offset % 64 == 0
            held.append(lease)
        elif action != "a" and held:
            lease = held.pop(which % len(held))
            held.append(allocator.shrink(lease, min(size, lease.size))) if action == "s" else allocator.free(lease)
        assert_apart(held + allocator.holes, 8192)
        assert allocator.used == sum(lease.size for lease in held) == 8192 - sum(h.size for h in allocator.holes)
    for lease in held:
        allocator.free(lease)
    assert allocator.holes == [Lease(0, 8192)]


class Trainer:
    def __init__(self, world, stream="s", seed=0, step=0, tally=None):
        self.scheduler, self.world, self.stream, self.seed, self.step = world.scheduler, world, stream, seed, step
        self.taken, self.was_cut = 0, False
        self.account = Account(stream, tally or Tally(4), lambda: None, lambda: setattr(self, "was_cut", True))
        self.scheduler.open(self.account, world.now)
        for _ in range(4):
            self._claim()

    def _claim(self):
        address = Address(Series(1, 1, 0, 1, self.seed, True, "keep"), Position(self.step, 0))
        self.scheduler.claim(self.account, JobKey(self.stream, address))
        self.step += 1

    @property
    def head(self):
        return self.account.jobs[self.account.head]

    def pin(self):
        """Ask for the next batch, and start sending it if it is there."""
        if self.account not in self.scheduler.store.pins:
            self.scheduler.wait(self.account)
            if self.head.state is State.READY:
                self.scheduler.pin(self.account, self.world.now)
        return self.account in self.scheduler.store.pins

    def take(self):
        if not self.pin():
            return False
        self.scheduler.take(self.account, self.world.now)
        self.taken += 1
        self._claim()
        return True


class World:
    """Workers and a clock, simulated."""

    def __init__(self, memory=1 << 20, workers=2, cost=lambda key: 0.01, size=lambda key: 1000):
        self.scheduler, self.workers, self.cost, self.size = Scheduler(memory), workers, cost, size
        self.now, self.running, self.builds, self._order = 0.0, [], [], itertools.count()

    def dispatch(self):
        while (idle := self.workers - len(self.running)) and (job := self.scheduler.next_job(idle, self.now)):
            heapq.heappush(self.running, (self.now + self.cost(job.key), next(self._order), job))

    def finish_one(self):
        end, _, job = heapq.heappop(self.running)
        self.now, size = max(self.now, end), self.size(job.key)
        if (job.lease and job.lease.size >= size) or self.scheduler.resize(job, size, self.now):
            self.scheduler.built(job, size, self.now)
            self.builds.append(job.key)

    def run(self, seconds, trainers=(), pause=0.0):
        """`trainers` take each batch as soon as they may, `pause` after the one before."""
        end, due = self.now + seconds, dict.fromkeys(trainers, self.now)
        while self.now < end:
            for trainer in trainers:
                while due[trainer] <= self.now and trainer.take():
                    due[trainer] = self.now + pause
            self.dispatch()
            wake = min([self.now + 0.25, *(when for when in due.values() if when > self.now)])
            if self.running and self.running[0][0] <= wake:
                self.finish_one()
            else:
                self.now = wake


def test_no_trainer_no_work_and_a_paused_one_stops_it_at_the_bound():
    world = World()
    world.run(5)
    assert not world.builds
    Trainer(world)
    world.run(60)
    assert len(world.builds) == 4


def test_one_address_is_built_once_and_a_late_trainer_misses_nothing():
    world = World()
    first, second = Trainer(world), Trainer(world)
    world.run(1, [first, second])
    late = Trainer(world)
    world.run(1, [first, second, late])
    assert late.taken == first.taken > 300 and len(world.builds) == len(set(world.builds))


def test_a_slow_trainer_slows_nobody():
    alone, shared = World(memory=20_000), World(memory=20_000)
    quick_alone, quick, slow = Trainer(alone), Trainer(shared), Trainer(shared)
    for _ in range(10):
        alone.run(1, [quick_alone])
        shared.run(1, [quick])
        shared.run(0.02, [slow], pause=1)
    assert quick.taken > 0.95 * quick_alone.taken and slow.taken == 10


def test_a_trainer_gains_no_worker_time_by_asking_many_times_at_once():
    world, tally = World(), Tally(4)
    lone, requests = Trainer(world), [Trainer(world, seed=seed, tally=tally) for seed in range(1, 9)]
    world.run(5, [lone, *requests])
    assert 0.9 < lone.taken / sum(each.taken for each in requests) < 1.1


def test_trainers_get_equal_worker_time():
    world = World(cost=lambda key: {"a": 0.002, "b": 0.006}[key.fingerprint])
    a, b = Trainer(world, "a"), Trainer(world, "b")
    world.run(10, [a, b])
    assert 2.5 < a.taken / b.taken < 3.5


def test_a_slow_stream_does_not_starve_a_quick_one():
    world = World(cost=lambda key: {"slow": 2.0, "quick": 0.001}[key.fingerprint])
    slow, quick = [Trainer(world, "slow", seed) for seed in range(3)], Trainer(world, "quick")
    world.run(60, [*slow, quick], pause=0.01)
    assert quick.taken > 0.9 * 6000 and sum(trainer.taken for trainer in slow) >= 28


def test_an_idle_quick_stream_costs_a_slow_one_no_worker():
    world = World(cost=lambda key: {"slow": 1.0, "quick": 0.001}[key.fingerprint])
    slow, quick = Trainer(world, "slow"), Trainer(world, "quick")
    world.run(1, [quick])
    world.run(60, [slow])
    assert slow.taken >= 115


def test_stalled_trainers_give_up_their_space_without_thrashing():
    world = World(memory=20 * 1216)
    stalled = [Trainer(world, seed=seed) for seed in range(1, 101)]
    for _ in range(40):
        for trainer in stalled:
            trainer.was_cut or trainer.pin()
        world.run(0.5)
    healthy, before = Trainer(world), len(world.builds)
    world.run(20, [healthy])
    assert healthy.taken > 0.85 * 4000 and len(world.builds) - before < healthy.taken * 1.05


def test_a_stalled_connection_is_not_cut_while_there_is_another_way():
    world = World(memory=5 * 1216)
    paused = Trainer(world, seed=1)
    world.run(1)
    assert paused.pin()
    healthy = Trainer(world)
    world.run(30, [healthy])
    assert healthy.taken > 1000 and not paused.was_cut
    world.run(1, [paused])
    assert paused.taken > 50


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from("oopptttccbbbbdfw"), st.integers(0, 20)), max_size=120))
def test_any_history_keeps_frames_apart_serves_everyone_and_frees_everything(actions):
    world = World(4096, 3, size=lambda key: 1 + hash(key.address.position) * (key.address.series.seed + 7) % 2048)
    scheduler, trainers, pinned = world.scheduler, [], {}
    for action, which in actions:
        trainer = trainers[which % len(trainers)] if trainers else None
        if action == "o":
            trainers.append(Trainer(world, "st"[which % 2], which % 3, which % 5))
        elif action in "pt" and trainer:
            trainer.pin() if action == "p" else trainer.take()
        elif action == "c" and trainer:
            scheduler.close(trainer.account)
        elif action == "b" and world.running:
            world.finish_one()
        elif action == "d" and world.running:
            scheduler.requeue(heapq.heappop(world.running)[2], world.now)
        elif action == "f" and world.running:
            scheduler.fail(heapq.heappop(world.running)[2], SampleError("bad"), world.now)
        elif action == "w":
            world.now += 3
        world.dispatch()
        trainers = [trainer for trainer in trainers if trainer.account.jobs]
        leases = [job.lease for job in scheduler.jobs.values() if job.lease]
        assert_apart(leases, 4096)
        assert scheduler.store.allocator.used == sum(lease.size for lease in leases)
        pinned = {(a, job): pinned.get((a, job), job.lease) for a, jobs in scheduler.store.pins.items() for job in jobs}
        assert all(job.state is State.READY and job.lease == lease for (_, job), lease in pinned.items())

    for trainer in trainers:
        if not trainer.was_cut and not any(job.error for job in trainer.account.jobs.values()):
            taken = trainer.taken
            for other in trainers:  # as their handlers would, which stop waiting once their batch is there
                if other.account.jobs and other.account.waiting and other is not trainer:
                    scheduler.close(other.account)
            if trainer.account.jobs:
                world.run(6, [trainer], pause=2)
                assert trainer.taken > taken
        scheduler.close(trainer.account)
    world.run(1)
    assert all(job.state is State.READY for job in scheduler.jobs.values())
    assert scheduler.store.allocator.used == sum(job.lease.size for job in scheduler.jobs.values())
    assert scheduler.store.lease(4096, (False, 1), world.now) == Lease(0, 4096) and not scheduler.jobs


def test_a_read_that_failed_in_the_queue_is_tried_again_when_it_is_asked_for():
    world = World(workers=1)
    trainer = Trainer(world)
    world.dispatch()
    world.scheduler.fail(world.running.pop()[2], SampleError("away", "read_failed"), world.now)
    world.run(1, [trainer])
    assert trainer.taken > 50


def test_a_frame_that_waits_for_a_stuck_builds_space_blocks_no_small_one():
    sizes = {"stuck": 1500, "large": 2000, "small": 64}
    world = World(4096, 4, size=lambda key: sizes[key.fingerprint])
    world.run(1, first := [Trainer(world, name) for name in sizes])
    for trainer in first:
        world.scheduler.close(trainer.account)
    world.run(1)
    world.cost = lambda key: 1000 if key.fingerprint == "stuck" else 0.01
    world.run(2, [Trainer(world, "stuck", seed=1)])
    large, small = Trainer(world, "large", seed=1), Trainer(world, "small", seed=1)
    world.run(10, [large, small])
    assert large.taken == 0 and small.taken > 500


def test_clients_that_stall_and_come_back_for_ever_leave_a_trainer_most_of_its_speed():
    world, seeds = World(memory=1 << 30, size=lambda key: 10 << 20), itertools.count(1)
    healthy = Trainer(world)
    world.run(10, [healthy])
    alone, stalled = healthy.taken, [Trainer(world, seed=next(seeds)) for _ in range(200)]
    for round in range(1000):
        healthy.taken *= round != 500
        stalled = [Trainer(world, seed=next(seeds)) if trainer.was_cut else trainer for trainer in stalled]
        for trainer in stalled:
            trainer.was_cut or trainer.pin()
        world.run(0.02, [healthy])
    assert healthy.taken > 0.7 * alone and next(seeds) > 400


def test_only_brief_builds_go_out_in_bursts():
    for seconds, count in ((0.0001, 3), (0.01, 1)):
        world = World()
        Trainer(world)
        first = world.scheduler.next_job(1, 0)
        assert world.scheduler.burst(first, 4, 0) == [first] and world.scheduler.resize(first, 1000, 0)
        world.scheduler.built(first, 1000, 0, seconds)
        burst = world.scheduler.burst(world.scheduler.next_job(1, 0), 4, 0)
        assert [job.key.address.position.epoch for job in burst] == [1, 2, 3][:count]


def stuck_world():
    """Both workers are on batches of one stream that never end."""
    world = World(cost=lambda key: 1000 if key.fingerprint == "stuck" else 0.01)
    trainer = Trainer(world, "stuck")
    trainer.pin()
    world.dispatch()
    return world, trainer, [job for *_, job in sorted(world.running)]


def test_preemption_needs_a_waiting_stream_and_spares_the_awaited_batch():
    world, _, (awaited, prefetched) = stuck_world()
    assert world.scheduler.preempt({awaited: 60, prefetched: 60}, 60) is None
    other = Trainer(world, "other")
    assert world.scheduler.preempt({awaited: 60, prefetched: 60}, 60) is None  # its trainer does not wait yet
    other.pin()
    assert world.scheduler.preempt({awaited: 0.5, prefetched: 0.5}, 60) is None  # slow, but not stuck on one sample
    assert world.scheduler.preempt({awaited: 60}, 60) is None  # a stream keeps its only worker
    assert world.scheduler.preempt({awaited: 60, prefetched: 60}, 60) is prefetched


def test_a_preempted_batch_does_not_take_the_last_worker_back():
    world, _, (awaited, prefetched) = stuck_world()
    (other := Trainer(world, "other")).pin()
    world.scheduler.requeue(world.scheduler.preempt({awaited: 60, prefetched: 60}, 0), 0)
    world.running = [entry for entry in world.running if entry[2] is awaited]
    world.run(1, [other])
    assert other.taken > 50 and prefetched.state is State.WAITING


def test_a_new_trainer_does_not_wait_for_a_crowd_that_never_reads():
    world = World(256 << 20, size=lambda key: 8 << 20)
    crowd = [Trainer(world, seed=seed) for seed in range(200)]
    world.now = 0.1
    trainer = Trainer(world, seed=1000)
    while not trainer.take():
        for client in crowd:
            if not client.was_cut:
                client.pin()
        world.run(0.05)
    assert world.now < 3


def test_frames_are_kept_for_sharing_only_once_two_trainers_read_one_series():
    world = World(4096, 1)
    first = Trainer(world)
    Trainer(world, seed=1), Trainer(world, step=9, tally=first.account.tally)
    probe = Account("s", Tally(4), lambda: None, lambda: None)  # as the test of user code's reproducibility asks
    world.scheduler.open(probe, world.now)
    world.scheduler.claim(probe, first.head.key._replace(copy=2))
    assert not world.scheduler.store.is_sharing
    Trainer(world, step=9)
    assert world.scheduler.store.is_sharing
