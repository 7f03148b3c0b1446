"""A small model that causes the fault named in the variable `FAULT`, at one batch size."""

import os
import signal
import sys
import time

import torch
from torch import Tensor, nn

FAULTY_BATCH = 5


def flood() -> None:
    for _ in range(2000):
        for stream in (1, 2):
            os.write(stream, b"x" * 2**19)


def exhaust() -> None:
    held = []
    while True:
        held.append(torch.ones(2**26))


FAULTS = {
    "segfaults": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hangs": lambda: time.sleep(3600),
    "exhausts memory": exhaust,
    "floods its output": flood,
    "calls sys.exit": lambda: sys.exit(0),
    "calls os._exit": lambda: os._exit(0),
}


class Net(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        if os.environ.get("FAULT") and type(input) is Tensor and len(input) == FAULTY_BATCH:
            FAULTS[os.environ["FAULT"]]()
        return super().forward(input)


def build() -> nn.Module:
    return Net(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))
