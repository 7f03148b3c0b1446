"""Backends that run the real module, each with a different fault."""

import os
import signal
import time
import traceback
from pathlib import Path

import example_engine
import psutil
import torch
from photofinish.backends import eager

from benchmarks import ruined  # noqa: F401
from photofinish import Backend, Engine, Loaded, Variant, register_backend


def siblings():
    """Return the other workers of the same fork server."""
    return [each for each in psutil.Process().parent().children() if each.pid != os.getpid()]


def crowded():
    """Run out of memory while any other worker exists."""
    if siblings():
        torch.empty(2**60, dtype=torch.uint8)


def crash_in_the_rounds():
    if any(frame.name == "timing" for frame in traceback.extract_stack()):
        os._exit(3)


FAULTS = {
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exits": lambda: os._exit(3),
    "hangs": lambda: time.sleep(3600),
    "oom": lambda: torch.empty(2**60, dtype=torch.uint8),
    "raises": lambda: int("first line\nsecond line"),
    "crowded": crowded,
    "late": crash_in_the_rounds,
    "slow": lambda: time.sleep(0.3),
}


def load(artifact: Path, target):
    real = eager.load(artifact, target).function
    fault = FAULTS.get(target.variant.name.removeprefix("faulty-"))
    ran = {"threads": torch.get_num_threads(), "others": [each.status() for each in siblings()]}
    # The mean of real outputs is the constant that comes closest to them.
    mean = [each.mean(0, keepdim=True).expand_as(each) for each in real(target.example)]

    def function(inputs):
        # This variant gives a larger batch's last example the answer of its first.
        if target.variant.name == "faulty-last" and target.batch_size > 2:
            return [torch.cat([each[:-1], each[:1]]) for each in real(inputs)]
        if fault and target.batch_size != 2:
            fault()
        return mean if target.variant.name == "faulty-constant" else real(inputs)

    return Loaded(function=function, ran=ran)


VARIANTS = [Variant(name=f"faulty-{name}", precision="fp32") for name in [*FAULTS, "last", "none"]]
# INT8 has the widest limit on the output error.
VARIANTS.append(Variant(name="faulty-constant", precision="int8"))
# This variant makes a run prepare calibration data, so tests can build GPU graphs without a GPU.
VARIANTS.append(Variant(name="calibrated", precision="fp32", calibrates=lambda _: True))
register_backend(Backend(variants=VARIANTS, build=eager.build, load=load))


class RepeatsAToken(example_engine.Uncached):
    """Gives the right logits when it is scored, and skips the model when it is timed."""

    def stream(self, prompts, count, choose=None):
        return super().stream(prompts, count, choose) if choose else [[5] * len(prompts)] * count


register_backend(
    Backend(
        variants=[Variant(name="repeats-a-token", precision="fp32", only_generates=True)],
        engine=Engine(build=example_engine.build, load=RepeatsAToken),
    )
)
