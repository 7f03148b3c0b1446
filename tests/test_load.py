"""Test the load generator on workers with a known service time, and the queue's simulation."""

import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from photofinish.errors import RowFailure
from photofinish.processes.remote import Call
from photofinish.scenarios.capacity import load
from photofinish.scenarios.capacity.pool import Pool, share_cores
from photofinish.scenarios.capacity.settings import Setting
from photofinish.scenarios.capacity.simulation import Simulation


@pytest.fixture
def pool_of(server):
    workers = []

    def pool_of(service_ms, instances=1, timeout_s=60, **faults):
        for _ in range(instances):
            workers.append(server.spawn(timeout_s))
            workers[-1].keep(Call("known_service:KnownService", (service_ms, faults)))
        return Pool(workers, requests=7)

    yield pool_of
    for worker in workers:
        worker.close()


@pytest.mark.quick
@pytest.mark.parametrize("busy", [0.5, 0.8])
def test_the_simulated_mean_wait_is_that_of_the_m_d_1_formula(busy):
    arrivals_s = load.poisson_arrivals(200_000, 0) * 0.01 / busy
    wait_ms = Simulation(Setting(), {1: [10]}).latencies_ms(arrivals_s).mean() - 10
    assert wait_ms == pytest.approx(10 * busy / (2 * (1 - busy)), rel=0.04)


@pytest.mark.quick
def test_the_simulated_capacity_is_that_of_the_m_m_1_formula():
    # The latency of that queue is exponential, at the service rate less the arrival rate.
    service_ms = np.random.default_rng(0).exponential(10, 50_000)
    simulation = Simulation(Setting(), {1: service_ms})
    assert simulation.capacity(100) == pytest.approx(100 - np.log(100) / 0.1, rel=0.06)
    assert simulation.capacity(30) == 0
    assert 90 < simulation.capacity(1e6) < 100


@pytest.mark.quick
def test_a_simulated_batch_starts_when_it_is_full_or_its_wait_is_over():
    setting = Setting(batch_size=3, max_wait_ms=5)
    arrivals_ms = np.array([0, 1, 2, 3, 100, 104])
    latencies_ms = Simulation(setting, {1: [10], 3: [14]}).latencies_ms(arrivals_ms / 1e3)
    assert arrivals_ms + latencies_ms == pytest.approx([16, 16, 16, 26, 117, 117])


@pytest.mark.quick
@given(st.integers(1, 16), st.integers(1, 20), st.integers(1, 8))
def test_instances_get_whole_cores_of_their_own_while_there_are_enough(count, instances, threads):
    shares = share_cores([[core, core + 100] for core in range(count)], instances, threads)
    assert len(shares) == instances
    assert all(len(set(own)) >= 2 * min(threads, count) for own in shares)
    assert all((cpu + 100) % 200 in own for own in shares for cpu in own)
    if instances * threads <= count:
        assert sum(map(len, shares)) == len(set().union(*shares))


@pytest.mark.parametrize("stalled", ["instance", "generator"])
def test_a_stall_shows_in_every_request_behind_it(pool_of, monkeypatch, stalled):
    pool, wait = pool_of(1, stalls_at=20 if stalled == "instance" else None), load.Dispatcher.wait
    stalls = [0.2] if stalled == "generator" else []

    def late_wait(dispatcher, *arguments):
        if stalls and dispatcher.sent >= 20:
            time.sleep(stalls.pop())
        return wait(dispatcher, *arguments)

    monkeypatch.setattr(load.Dispatcher, "wait", late_wait)
    arrivals_ms = load.poisson_arrivals(100, 0) * 5
    latencies_ms = load.run_trial(pool, Setting(), arrivals_ms / 1e3).latencies_ms
    left_ms = arrivals_ms[19] + 200 - arrivals_ms[19:]
    assert (left_ms > 0).sum() > 20
    assert (latencies_ms[19:] >= left_ms).all()


def test_batches_keep_their_size_and_wait_and_every_request_is_answered_once(pool_of):
    pool, setting = pool_of(1), Setting(batch_size=4, max_wait_ms=50)
    found = load.run_trial(pool, setting, np.array([0] * 9 + [0.5] * 5))
    batches = pool.workers[0].ask("batches")
    assert list(map(len, batches)) in ([4, 4, 1, 4, 1], [4, 4, 4, 2])
    assert sorted(each for batch in batches for each in batch) == sorted([*range(7)] * 2)
    assert found.waits_ms[-1] >= 50


def test_overload_ends_a_trial_early_and_its_queue_still_counts(pool_of):
    found = load.run_trial(pool_of(10), Setting(), load.poisson_arrivals(5000, 0) / 1000, 50)
    assert found.overloaded
    assert 250 < len(found.latencies_ms) < 4000
    assert np.percentile(found.latencies_ms, 99) > 50


def test_a_queue_that_only_grows_is_overloaded_though_it_meets_a_loose_limit(pool_of):
    found = load.run_trial(pool_of(4), Setting(), load.poisson_arrivals(100, 0) / 500, 60_000)
    assert found.overloaded
    assert len(found.latencies_ms) == 100


@pytest.mark.parametrize(("fault", "status"), [("dies_at", "failed"), ("hangs_at", "timeout")])
def test_an_instance_that_dies_or_hangs_fails_the_trial(pool_of, fault, status):
    pool = pool_of(1, instances=2, timeout_s=2 if status == "timeout" else 60, **{fault: 3})
    with pytest.raises(RowFailure) as failure:
        load.run_trial(pool, Setting(), load.poisson_arrivals(50, 0) / 500)
    assert failure.value.status == status
