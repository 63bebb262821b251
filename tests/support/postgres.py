"""A real PostgreSQL server on loopback, which asks for passwords."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
import sqlalchemy

from fedmq import Query
from support import until

PASSWORD = "c0rrect/h@rse%20battery"


def _programs():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not (initdb := shutil.which("initdb") or next(reversed(installed), None)):
        pytest.skip("PostgreSQL is not installed")
    return Path(initdb).parent


class Postgres:
    def __init__(self, port):
        self.port = port
        self.url = f"postgresql://owner@127.0.0.1:{port}/postgres"

    def connect(self):
        return psycopg.connect(self.url, password=PASSWORD, autocommit=True)

    def execute(self, sql):
        with self.connect() as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def save(self, frame, folder):
        """The frame as a table, and what to register."""
        engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=self.connect, poolclass=sqlalchemy.NullPool)
        frame.to_sql("saved", engine, if_exists="replace", index=False)
        (folder / "password").write_text(PASSWORD)
        return Query(self.url, table="saved", password_file=str(folder / "password"))

    def answers(self):
        try:
            return self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False


@contextmanager
def postgres():
    programs, account = _programs(), {}
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        Path(folder, "password").write_text(PASSWORD)
        if os.getuid() == 0:  # PostgreSQL does not run as root.
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, f"{folder}/password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        setup = [
            "-D",
            "data",
            "-U",
            "owner",
            "--pwfile=password",
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
            "--locale=C",
            "-N",
        ]
        subprocess.run([programs / "initdb", *setup], cwd=folder, check=True, capture_output=True, **account)
        probe.bind(("127.0.0.1", 0))
        server = Postgres(probe.getsockname()[1])
        probe.close()
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(server.port), "-k", "", "-F"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL, **account) as process:
            try:
                until(lambda: process.poll() is not None or server.answers())
                assert process.poll() is None
                yield server
            finally:
                process.send_signal(signal.SIGINT)
