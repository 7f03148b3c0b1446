"""The fork server, and the loop that each of its workers runs.

The standard library's fork server imports the user's `__main__` again in every child, and lets a
suspended child outlive a killed parent; this one does neither.
"""

import contextlib
import ctypes
import gc
import os
import pkgutil
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from photofinish.errors import InputError, RowFailure, Unavailable, is_out_of_memory, one_line
from photofinish.processes import hub_kernels
from photofinish.processes.heap import forget_host_peak
from photofinish.processes.remote import Call

PR_SET_PDEATHSIG = 1


def serve(control: Connection) -> None:
    """Forks and reaps workers on request, and ends them all when the parent goes away."""
    if failure := _failure_of_preload(control.recv()):
        control.send(failure)
        return
    workers: set[int] = set()
    try:
        control.send(None)
        while True:
            match control.recv():
                case ("fork", quiet):
                    with socket.fromfd(
                        control.fileno(), socket.AF_UNIX, socket.SOCK_STREAM
                    ) as sock:
                        _, channels, _, _ = socket.recv_fds(sock, 1, 1)
                    if not channels:
                        return
                    (channel,) = channels
                    server = os.getpid()
                    if (pid := os.fork()) == 0:
                        control.close()
                        _work(Connection(channel), server, quiet)
                    os.setpgid(pid, pid)
                    os.close(channel)
                    workers.add(pid)
                    control.send(pid)
                case ("load", imports):
                    control.send(_failure_of_preload(imports))
                case ("end", pid):
                    workers.remove(pid)
                    control.send(_end(pid))
    except (EOFError, ConnectionError):
        pass
    finally:
        for pid in workers:
            _end(pid)


def _failure_of_preload(imports: Call[None]) -> Exception | None:
    try:
        _preload(imports)
    except Exception as error:
        return _as_failure(error)
    return None


def _preload(imports: Call[None]) -> None:
    with _uncollected(), hub_kernels.guarded():
        import torch

        from photofinish.registry import load_plugins

        load_plugins()
        imports.run()
    if torch.cuda.is_initialized():
        raise InputError(
            "a library or plug-in started CUDA while it was imported, which forked workers cannot "
            "survive; move that call into a function, or uninstall the library"
        )
    # Free heap that workers inherited would take their allocations without growing them.
    forget_host_peak()


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Pauses the garbage collector, and then hides from it all that was made meanwhile.

    Imports make millions of lasting objects, and walking them in vain would take seconds.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _end(pid: int) -> int:
    """Kills a worker with whatever it started, and gives its exit code."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(channel: Connection, server: int, quiet: bool) -> NoReturn:
    """Answers requests until the channel closes. `.name` calls a method of the object kept last."""
    try:
        _detach(server, quiet)
        os.set_inheritable(channel.fileno(), False)
        kept: Any = None
        while True:
            name, args, keep = channel.recv()
            try:
                function = getattr(kept, name[1:]) if name[0] == "." else pkgutil.resolve_name(name)
                answer = function(*args)
                if keep:
                    kept, answer = answer, None
                channel.send(answer)
            except BaseException as error:
                if quiet or os.environ.get("PHOTOFINISH_VERBOSE"):
                    traceback.print_exc()
                channel.send(_as_failure(error))
    finally:
        os._exit(0)


def _detach(server: int, quiet: bool) -> None:
    # Only the server needs this, and it makes each `torch.cuda.is_available()` slow.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server:
            os._exit(1)
        # When memory runs out, the system should take a worker and leave the run.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if quiet:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)


def _as_failure(error: BaseException) -> Exception:
    """Turns any exception into one that the parent can unpickle without PyTorch."""
    if isinstance(error, InputError | RowFailure):
        return error
    if isinstance(error, Unavailable):
        return RowFailure("unavailable", " ".join(str(error).split()))
    return RowFailure("oom" if is_out_of_memory(error) else "failed", one_line(error))


if __name__ == "__main__":
    # No argument is left behind, since a user's file may call `parse_args()` as it is imported.
    serve(Connection(int(sys.argv.pop())))
    os._exit(0)
