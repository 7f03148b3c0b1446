"""Starts the instances of a setting, each in a worker and on its own cores."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from photofinish.processes.worker import ForkServer, Worker
from photofinish.results.schema import Memory
from photofinish.scenarios.capacity.calls import Service, open_instance
from photofinish.scenarios.capacity.settings import Setting


@dataclass(frozen=True)
class Pool:
    """Loaded instances. Each holds the same `requests`. The `facts` are for a row's `ran`."""

    workers: Sequence[Worker]
    requests: int
    facts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_alive(self) -> bool:
        return all(worker.alive for worker in self.workers)

    def memory(self) -> Memory:
        """Returns the sum of the instances' memory."""
        found = [vars(worker.ask("memory")) for worker in self.workers]
        known = (key for key in found[0] if all(each[key] for each in found))
        return Memory(**{key: round(sum(each[key] for each in found), 3) for key in known})


@contextlib.contextmanager
def start_pool(
    server: ForkServer, service: Service, setting: Setting, timeout_s: float
) -> Iterator[Pool]:
    cpus = share_cores(physical_cores(), setting.instances, setting.threads)
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(server.spawn(timeout_s)) for _ in cpus]
        for worker in workers:
            stack.callback(worker.kill)
        # Instances open one by one. In a container, NVML hides process ids, so an instance is
        # identified as the process that has just appeared on the GPU.
        for worker, own in zip(workers, cpus, strict=True):
            worker.keep(open_instance(service, setting.threads, own))
            worker.post("load")
        (requests, form), *_ = [worker.result() for worker in workers]
        yield Pool(workers, requests, form | {"cpus": cpus})


def share_cores(cores: Sequence[Sequence[int]], instances: int, threads: int) -> list[list[int]]:
    """Gives each instance an equal share of the cores. If there are too few, shares overlap."""
    share = max(len(cores) // instances, min(threads, len(cores)))
    places = (range(index * share, (index + 1) * share) for index in range(instances))
    return [sorted(cpu for place in own for cpu in cores[place % len(cores)]) for own in places]


def physical_cores() -> list[list[int]]:
    """Lists the usable CPUs of each physical core. It is empty where nothing can be pinned."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(cores.values())
