"""The parent's handles on the fork server and on its workers. Every wait blocks."""

import contextlib
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from photofinish.errors import OutOfTime, RowFailure, WorkerDied
from photofinish.processes.remote import Call, Result
from photofinish.storage.paths import cache_folder, home_for_libraries

ENVIRONMENT = {
    # A benchmark makes no network call that the user did not ask for.
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    # Transformers would otherwise replace a model's layers with kernels from the Hub.
    "DISABLE_KERNEL_MAPPING": "1",
    # A fork keeps no thread and no CUDA context, so imports must start neither.
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # A model's fingerprint hashes its pickle, in which sets must keep their order.
    "PYTHONHASHSEED": "0",
}
# Finds photofinish in a plain checkout, without putting the checkout before the user's modules.
BOOT = (
    "import runpy, sys; sys.path.append(sys.argv.pop()); "
    "runpy.run_module('photofinish.processes.server', run_name='__main__')"
)
# How often a wait looks at processes that may fail meanwhile.
GLANCE_S = 0.25
# A worker that writes this much within its time limit is at work, and not merely logging.
MIN_PROGRESS_BYTES = 2**20


class OtherRanks(Protocol):
    """The further ranks of a distributed row, which fail and end with its worker."""

    def failures(self) -> list[RowFailure]: ...

    def close(self) -> None: ...


class ForkServer(contextlib.AbstractContextManager["ForkServer"]):
    """Starts a process that runs `preload` at once. The first `spawn` waits for it to finish."""

    def __init__(self, preload: Call[None], verbose: bool = False) -> None:
        self._verbose = verbose
        self._ready = False
        self.deadline = math.inf
        defaults = {
            "HOME": str(home_for_libraries()),
            "TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "inductor"),
            "PHOTOFINISH_VERBOSE": "1" if verbose else "",
            "PYTHONWARNINGS": "default" if verbose else "ignore",
        }
        root = Path(__file__).parents[2]
        self._socket, theirs = socket.socketpair()
        self._control = Connection(os.dup(self._socket.fileno()))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", BOOT, str(theirs.fileno()), str(root)],
                env=defaults | dict(os.environ) | ENVIRONMENT,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
            )
        self._control.send(preload)

    @contextlib.contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """Makes every wait inside raise `OutOfTime` at this monotonic time, and end its worker."""
        outer, self.deadline = self.deadline, min(self.deadline, deadline)
        try:
            yield
        finally:
            self.deadline = outer

    def spawn(self, timeout_s: float | None = None, quiet: bool = True) -> "Worker":
        self._wait_until_ready()
        ours, theirs = socket.socketpair()
        with theirs, self._exchange():
            self._control.send(("fork", quiet and not self._verbose))
            socket.send_fds(self._socket, [b"!"], [theirs.fileno()])
            return Worker(self, self._receive(), Connection(ours.detach()), timeout_s)

    def load(self, imports: Call[None]) -> None:
        """Runs further imports in the server, which every later worker then inherits."""
        self._wait_until_ready()
        self._ready = False
        self._control.send(("load", imports))
        self._wait_until_ready()

    def call(
        self, call: Call[Result], timeout_s: float | None = None, quiet: bool = True
    ) -> Result:
        """Runs one function in a worker of its own."""
        with self.spawn(timeout_s, quiet) as worker:
            return worker.call(call)

    def end(self, pid: int) -> int:
        if self._control.closed:
            return -signal.SIGKILL
        with self._exchange():
            self._control.send(("end", pid))
            return self._receive()

    def __exit__(self, *exception: object) -> None:
        self._control.close()
        self._socket.close()
        if not self._ready:
            self._process.kill()
        self._process.wait()

    def _wait_until_ready(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        if not self._ready:
            if not self._control.poll(_seconds_until(self.deadline)):
                raise OutOfTime
            self._ready = True
            self._receive()

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """Guards one request and its answer.

        If Ctrl-C interrupts them the two sides are out of step, so the server ends, with its
        workers.
        """
        try:
            yield
        except KeyboardInterrupt:
            self.__exit__()
            raise

    def _receive(self) -> Any:
        try:
            answer = self._control.recv()
        except EOFError:
            raise ConnectionError("the fork server died; try again with --verbose") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


class Worker(contextlib.AbstractContextManager["Worker"]):
    """One forked process. A request that fails raises `RowFailure` and ends the worker."""

    def __init__(
        self, server: ForkServer, pid: int, channel: Connection, timeout_s: float | None
    ) -> None:
        self.pid = pid
        self._server = server
        self.channel = channel
        self._timeout_s = timeout_s
        self._oom_kills = 0
        self._patient = False
        self._step, self._due = "", math.inf
        self.other_ranks: OtherRanks | None = None

    @property
    def alive(self) -> bool:
        return not self.channel.closed

    def call(self, call: Call[Result]) -> Result:
        return self._request(call.name, call.args, keep=False)

    def call_while_it_writes(self, call: Call[Result]) -> Result:
        """Makes a call whose time limit starts again whenever it has written or fetched data."""
        self._patient = True
        return self.call(call)

    def keep(self, call: Call) -> None:
        """Makes an object in the worker, whose methods `ask` then calls."""
        self._request(call.name, call.args, keep=True)

    def ask(self, method: str, *args: Any) -> Any:
        return self._request(f".{method}", args, keep=False)

    def post(self, method: str, *args: Any) -> None:
        """Calls a method without waiting for it. It is light enough for thousands a second."""
        self._transmit(method, (f".{method}", args, False))

    def start(self, call: Call) -> None:
        """Starts a function without waiting for it."""
        self._send(call.name, call.args, keep=False)

    def result(self) -> Any:
        """Waits for the answer to the last request."""
        if self._answers_in_time():
            answer = self._answer()
        elif time.monotonic() >= self._server.deadline:
            self.close()
            raise OutOfTime
        else:
            reason = f"the {self._step} step took over {self._timeout_s:g} s; raise --timeout"
            answer = RowFailure("timeout", reason)
        if isinstance(answer, Exception):
            answer = self._cause(answer)
            self.close()
            raise answer
        return answer

    def seconds_left(self) -> float | None:
        """Gives how long the last request may still take, or None if it has no limit."""
        return _seconds_until(min(self._due, self._server.deadline))

    def failure(self) -> RowFailure | None:
        """Gives the started function's failure if it has failed.

        It does so once, and never waits.
        """
        if not (self.alive and self.channel.poll()):
            return None
        answer = self._answer()
        self.close()
        return answer if isinstance(answer, RowFailure) else RowFailure("failed", str(answer))

    def core(self) -> int | None:
        """Gives the core on which the worker's main thread last ran, on Linux."""
        with contextlib.suppress(OSError):
            return int(Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()[36])
        return None

    def suspend(self) -> None:
        """Stops the process, so that its spinning threads take nothing from another's turn."""
        self._signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        yield
        self.suspend()

    def kill(self) -> None:
        """Starts to end the process. A GPU worker takes a while to end, which `close` waits for."""
        self._signal(signal.SIGKILL)

    def close(self) -> int | None:
        if not self.alive:
            return None
        self.channel.close()
        if self.other_ranks:
            self.other_ranks.close()
        return self._server.end(self.pid)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _signal(self, number: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def _request(self, name: str, args: tuple[Any, ...], keep: bool) -> Any:
        self._send(name, args, keep)
        return self.result()

    def _send(self, name: str, args: tuple[Any, ...], keep: bool) -> None:
        self._oom_kills = _oom_kills()
        self._transmit("loading" if keep else _step_name(name), (name, args, keep))

    def _transmit(self, step: str, request: tuple[str, tuple[Any, ...], bool]) -> None:
        """Sends a request. If the worker is already dead, that shows when its answer is read."""
        self._step = step
        self._start_time_limit()
        with contextlib.suppress(ConnectionError):
            self.channel.send(request)

    def _start_time_limit(self) -> None:
        self._due = time.monotonic() + (self._timeout_s or math.inf)

    def _answers_in_time(self) -> bool:
        if self.other_ranks:
            while not self.channel.poll(GLANCE_S):
                if self.other_ranks.failures() or self.seconds_left() == 0:
                    return False
            return True
        written = self._written_bytes() if self._patient else 0
        while not self.channel.poll(self.seconds_left()):
            before, written = written, self._written_bytes() if self._patient else 0
            if written - before < MIN_PROGRESS_BYTES:
                return False
            self._start_time_limit()
        return True

    def _written_bytes(self) -> int:
        """Gives how many bytes the worker has written so far, on Linux."""
        with contextlib.suppress(OSError):
            return int(Path(f"/proc/{self.pid}/io").read_text().split("wchar:")[1].split()[0])
        return 0

    def _answer(self) -> Any:
        try:
            return self.channel.recv()
        except (EOFError, ConnectionError):
            return _death(self.close() or 0, _oom_kills() > self._oom_kills)

    def _cause(self, own: Exception) -> Exception:
        """Finds the failure that came first.

        When one rank fails, the others only report lost connections.
        """
        if not (self.other_ranks and self.alive):
            return own
        time.sleep(3 * GLANCE_S)
        return min(
            [*self.other_ranks.failures(), own], key=lambda each: not isinstance(each, WorkerDied)
        )


def _seconds_until(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 0)


def _step_name(function: str) -> str:
    return re.split("[.:]", function.removesuffix(".function"))[-1].replace("_", "-")


def _death(exit_code: int, memory_ran_out: bool) -> RowFailure:
    if exit_code == -signal.SIGKILL and memory_ran_out:
        return WorkerDied("oom", "the system ran out of memory and killed the worker")
    if exit_code < 0:
        how = f"was ended by {signal.Signals(-exit_code).name}"
    else:
        how = f"exited with code {exit_code}"
    return WorkerDied("failed", f"the worker {how}; --verbose shows its output")


def _oom_kills() -> int:
    counters = Path("/proc/vmstat")
    found = counters.exists() and re.search(r"^oom_kill (\d+)", counters.read_text(), re.M)
    return int(found[1]) if found else 0
