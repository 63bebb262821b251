"""The `fedmq` command, as a user runs it and, where only speed matters, inside this process."""

import contextlib
import io
import json
import signal
import subprocess
import sys

from fedmq.cli import app
from support import until


def cli(*arguments):
    """What it printed. A FedmqError is raised as it is."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        app(list(map(str, arguments)), standalone_mode=False)
    return out.getvalue()


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json"))


def offer(home, path, name, *options, allow="train,stats,pointers"):
    access = ["--allow", allow, "--researcher", "all"]
    return cli("node", "dataset", "add", path, "--name", name, *access, *options, "--home", home)


def set_rules(home, **rules):
    path = home / "policy.toml"
    kept = [line for line in path.read_text().splitlines() if line.partition(" =")[0] not in rules]
    path.write_text("\n".join([*(f"{key} = {str(value).lower()}" for key, value in rules.items()), *kept]))


class Service:
    """A command that keeps running, with its output in a file. It can be killed and started again."""

    def __init__(self, log, ready, *command, **options):
        self.log, self._ready, self._command, self._options = log, ready, list(map(str, command)), options
        self.process = None

    @classmethod
    def fedmq(cls, log, ready, *arguments):
        return cls(log, ready, sys.executable, "-m", "fedmq", *arguments)

    def start(self, wait=True):
        self._offset = len(self.output) if self.log.exists() else 0
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **self._options
            )
        return self.says(self._ready) if wait else self

    def says(self, text):
        def said():
            ended = self.process.poll() is not None
            found = text in self.output[self._offset :]
            assert found or not ended, self.output
            return found

        until(said)
        return self

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def stop(self, how=signal.SIGTERM):
        if self.process:
            self.process.send_signal(how)
            return self.process.wait(60)
        return None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
