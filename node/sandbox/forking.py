"""The fork server: a process that has imported the heavy libraries, holds no secret, and forks workers.

Importing torch takes seconds, and forking takes milliseconds. The server is started with `subprocess`, so it shares
no memory with the consumer and does not import anyone's `__main__`. It only ever imports: a child forked after
torch has computed on several threads would hang.
"""

import gc
import json
import os
import signal
import site
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from fedmq.node.sandbox import channel, usage
from fedmq.node.sandbox.libraries import python_path

_WORKER = "fedmq.node.worker"  # the module that a fork server runs. It lies above this one, so it is not imported.
# By their exact names, since any other variable may hold a password or a token of the owner's.
_PASSED_ON = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONNOUSERSITE", "PYTHONUTF8", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "CUDA_MODULE_LOADING", "NVIDIA_TF32_OVERRIDE"),
    *("OPENBLAS_CORETYPE", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "MKL_THREADING_LAYER"),
)


class ForkServer:
    """The consumer's handle. Thread-safe; starts the server when it is first needed, and again if it dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def preload(self, libraries: Sequence[str]) -> None:
        """Have the server import them now. It returns at once, and the next call waits for the imports."""
        with self._lock, suppress(OSError):
            self._send({"preload": libraries})

    def fork(self, libraries: Sequence[str], fresh: bool, descriptors: Sequence[int]) -> int:
        """Start a worker on a channel and an output pipe. A `fresh` one inherits no imports, as a GPU needs."""
        return self._call({"preload": [] if fresh else libraries, "fork": True, "fresh": fresh}, descriptors)

    def end(self, pid: int) -> int | None:
        """Kill a worker and all that it started. Returns its exit code, negative for a signal."""
        with suppress(OSError, EOFError):
            return self._call({"end": pid})
        return None

    def close(self) -> None:
        self._closed = True
        if (process := self._process) and process.returncode is None:
            process.terminate()
            process.wait()
            _end_session(process.pid)
            self._channel.close()

    def _call(self, request: dict[str, Any], descriptors: Sequence[int] = ()) -> Any:
        with self._lock:
            self._send(request, descriptors)
            return json.loads(channel.receive_bytes(self._channel)[0])

    def _send(self, request: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        if self._closed:
            raise EOFError
        if self._process and self._process.poll() is not None:
            _end_session(self._process.pid)
            self._process = None
        if not self._process:
            self._start()
        channel.send_bytes(self._channel, json.dumps(request).encode(), descriptors)

    def _start(self) -> None:
        self._channel, theirs = socket.socketpair()
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        environment["PYTHONHASHSEED"] = "0"  # so that a plan which loops over a set does the same everywhere
        environment["PYTHONUSERBASE"] = site.getuserbase()
        environment["PYTHONPATH"] = os.pathsep.join(python_path())
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _WORKER, "forking", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )


def _end_session(server: int) -> None:
    """The workers of a server that was killed die with it, but not what their plans have started."""
    for pid in usage.family(server, os.getsid):
        with suppress(OSError):
            os.killpg(os.getpgid(pid), signal.SIGKILL)


def serve(control: socket.socket, preload: Callable[[str], None], work: Callable[[socket.socket], None]) -> None:
    """The server's life. `preload` imports a library by its name, and `work` is a worker's life on its channel."""
    # Children stay unreaped until they are ended, so that a pid never passes to a stranger before it is signalled.
    children: set[int] = set()
    signal.signal(signal.SIGTERM, lambda *_: _leave(children))
    with suppress(EOFError, OSError):
        while True:
            body, descriptors = channel.receive_bytes(control)
            request = json.loads(body)
            _import(request.get("preload", ()), preload)
            if "fork" in request:
                children.add(pid := _fork(control, descriptors, request["fresh"], work))
                channel.send_bytes(control, json.dumps(pid).encode())
            elif "end" in request:
                code = _end(request["end"]) if request["end"] in children else None
                children.discard(request["end"])
                channel.send_bytes(control, json.dumps(code).encode())
    _leave(children)


def _import(libraries: Sequence[str], preload: Callable[[str], None]) -> None:
    """What imports make lasts, so collecting among it is wasted time, and in a worker would copy the shared pages."""
    gc.disable()
    for library in libraries:
        with suppress(Exception):  # The worker meets the same error, and reports it.
            preload(library)
    gc.freeze()
    gc.enable()


def _fork(control: socket.socket, descriptors: list[int], fresh: bool, work: Callable[[socket.socket], None]) -> int:
    if pid := os.fork():
        with suppress(OSError):  # The child got there first.
            os.setpgid(pid, pid)
        for descriptor in descriptors:
            os.close(descriptor)
        return pid
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        control.close()
        talk, output = descriptors
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        if fresh:
            os.set_inheritable(talk, True)
            os.execv(sys.executable, [sys.executable, "-P", "-m", _WORKER, "fresh", str(talk)])
        work(socket.socket(fileno=talk))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end(pid: int) -> int:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _leave(children: set[int]) -> NoReturn:
    for pid in children:
        _end(pid)
    os._exit(0)
