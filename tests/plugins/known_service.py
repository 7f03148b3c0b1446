"""A worker's object that takes a known time for each batch, and may stall, hang or die in one."""

import os
import time


class KnownService:
    def __init__(self, service_ms, faults):
        self._service_s, self._faults, self._batches = service_ms / 1e3, faults, []

    def answer(self, requests):
        self._batches.append(requests)
        fault = next((k for k, call in self._faults.items() if call == len(self._batches)), None)
        if fault == "dies_at":
            os._exit(3)
        time.sleep(self._service_s + {"stalls_at": 0.2, "hangs_at": 3600}.get(fault, 0))

    def batches(self):
        return self._batches
