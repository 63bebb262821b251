"""Child processes and scratch folders that never outlive us, even when we are killed.

A small shell watches a pipe whose other end only this process holds. The kernel closes that end however we die,
and the shell then cleans up. Unlike a parent-death signal, this also works on macOS and from any thread.

A child is always given its environment. An inherited one can be moved by another thread's `setenv` while the child
starts, which then fails with "Bad address".
"""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

# `exec` makes the program itself the leader of the process group, so its pid is the one that we hold.
_WATCHER = """
exec 3<&0
(trap '' TERM; read -r _ <&3; kill -TERM 0; n=0
 while kill -0 $$ && [ $n -lt 50 ]; do sleep 0.2; n=$((n + 1)); done; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&- </dev/null
"""

# The second pass removes what a dying process wrote during the first.
_CLEANER = 'read -r _; sleep 2; rm -rf -- "$1" || { sleep 10; rm -rf -- "$1"; }'


class ChildProcess:
    """A program in its own process group, which ends when this process does."""

    def __init__(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None, output: IO[bytes] | None = None
    ) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER, "fedmq-watcher", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ if env is None else env,
            start_new_session=True,
        )
        self.pid = self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait(self) -> int:
        return self._process.wait()

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def stop(self, grace: float = 15) -> None:
        """Ask the program to end, wait up to `grace` seconds, and then kill whatever is left of its group."""
        assert self._process.stdin
        if self._process.stdin.closed:
            return
        self.ask_to_stop()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        # The watching shell is still in the group, so its number cannot have passed to another.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.stdin.close()
        self._process.wait()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder, removed at the end of the block or soon after this process is killed."""
    folder = tempfile.mkdtemp(prefix="fedmq-")
    cleaner = subprocess.Popen(
        ["/bin/sh", "-c", _CLEANER, "fedmq-cleaner", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ,
        start_new_session=True,
    )
    with cleaner:
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            cleaner.kill()
