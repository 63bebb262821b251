"""Datasets from SQLite and from a real PostgreSQL: read-only, in batches, and without the password getting anywhere."""

import sqlite3
from contextlib import closing
from datetime import datetime

import pytest

import fedmq
from fedmq import ConfigError, DataError, Query
from support.formats import read
from support.plans import Linear
from support.postgres import PASSWORD

ACCESS = ["--allow", "train,stats", "--researcher", "all"]


@pytest.fixture
def server(postgres_server, monkeypatch):
    monkeypatch.setenv("FEDMQ_DATABASE_PASSWORD", PASSWORD)
    postgres_server.execute("DROP TABLE IF EXISTS visits")
    postgres_server.execute(
        "CREATE TABLE visits AS SELECT n % 90 AS age, n / 8.0 AS dose FROM generate_series(1, 50) AS n"
    )
    return postgres_server


def sqlite(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return f"sqlite:///{path}"


def test_postgresqls_types(server):
    columns = {
        "7::smallint": ("integer", 7),
        "1.10::numeric(5, 2)": ("float", 1.1),
        "912345671000000103::bigint": ("text", "912345671000000103"),
        "912345671000000103::numeric": ("text", "912345671000000103"),
        "true": ("boolean", 1),
        "'007'": ("text", "007"),
        "'NA 100%'::char(9)": ("text", "NA 100%"),
        "date '9999-12-31'": ("date", datetime(9999, 12, 31)),
        "timestamptz '2024-06-01 12:00-04'": ("date", datetime(2024, 6, 1, 16)),
        "time '08:30'": ("text", "08:30:00"),
    }
    named = ", ".join(f"{expression} AS c{at}" for at, expression in enumerate(columns))
    found = read(Query(server.url, f"SELECT {named} UNION ALL SELECT {', '.join(['NULL'] * len(columns))};"))
    assert list(found.values()) == [(kind, [value, None]) for kind, value in columns.values()]


def test_a_column_may_change_from_one_batch_to_the_next(tmp_path):
    rows = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 60000)"
    late = [("NULL", "'x'"), ("1", "1.5"), ("1", "''"), ("NULL", "'2024-01-15'"), ("1", "'007'")]
    columns = ", ".join(f"iif(n < 60000, {early}, {last}) AS c{at}" for at, (early, last) in enumerate(late))
    found = read(Query(sqlite(tmp_path / "a.db", "CREATE TABLE t (a)"), f"{rows} SELECT {columns} FROM r"))
    assert [(kind, values[0], values[-1]) for kind, values in found.values()] == [
        ("text", None, "x"),
        ("float", 1, 1.5),
        ("integer", 1, None),
        ("date", None, datetime(2024, 1, 15)),
        ("text", "1", "007"),
    ]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM visits",
        "SELECT 1; COMMIT; DELETE FROM visits",
        "SELECT E'\\''; COMMIT; DELETE FROM visits; SELECT '",
        "WITH gone AS (DELETE FROM visits RETURNING *) SELECT * FROM gone",
        "SELECT emptied()",
        "SELECT set_config('transaction_read_only', 'off', false), emptied()",
    ],
)
def test_nothing_can_be_written_to_postgresql(server, sql):
    server.execute("CREATE OR REPLACE FUNCTION emptied() RETURNS int AS 'DELETE FROM visits RETURNING 1' LANGUAGE sql")
    with pytest.raises((ConfigError, DataError)):
        read(Query(server.url, sql))
    assert server.execute("SELECT count(*) FROM visits") == [(50,)]


def test_nothing_can_be_written_to_sqlite_and_no_file_is_made(tmp_path):
    url = sqlite(tmp_path / "a b#%.db", 'CREATE TABLE "odd; name" (a); INSERT INTO "odd; name" VALUES (1)')
    pytest.raises(DataError, read, Query(url, 'WITH x AS (SELECT 1) DELETE FROM "odd; name" RETURNING a')).match(
        "readonly"
    )
    assert read(Query(url, table="odd; name")) == {"a": ("integer", [1])}
    pytest.raises(DataError, read, Query(f"sqlite:///{tmp_path}/absent.db", table="t")).match("names no file")
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:hunter2@db/cdm",
        "postgresql://db/cdm?password=hunter2",
        "ann:hunter2@db",
        "postgresql://a@b:hunter2@db",
    ],
)
def test_a_password_in_the_url_is_refused_and_not_repeated(url):
    assert "hunter2" not in str(pytest.raises(ConfigError, Query, url, table="visits").value)


def test_a_database_that_cannot_be_made_read_only_is_refused():
    pytest.raises(ConfigError, read, Query("mssql+pyodbc://127.0.0.1/cdm", table="visits")).match("read-only")


class Prying(Linear):
    secret: str = ""

    def data(self, source):
        import os
        import pathlib

        assert not any("PASSWORD" in name for name in os.environ)
        try:
            pathlib.Path(self.secret).read_text()
        except PermissionError:
            return super().data(source)
        raise AssertionError("the password file can be read")


def test_a_snapshot_is_refreshed_by_update_and_the_password_gets_nowhere(server, open_lab, tmp_path, capfd):
    lab, secret, query = open_lab(approval=False), tmp_path / "secret", tmp_path / "cohort.sql"
    secret.write_text(PASSWORD + "\r\n")
    query.write_text(
        "-- adults; only\nSELECT age AS a, age AS b, age AS c, dose AS value FROM visits WHERE age > 17;\n"
    )
    flags = ["--database", server.url, "--query", query, "--password-file", secret]
    shown = lab.owner("lyon", "dataset", "add", "--name", "adults", *ACCESS, *flags)
    federation = lab.connect()
    server.execute("DELETE FROM visits WHERE age > 40")
    assert federation.search("adults")[0].rows == 33
    shown += lab.owner("lyon", "dataset", "update", "adults")
    assert "It had 33 rows, and now has 23." in shown
    plan = Prying(secret=str(secret), lr=1e-6)
    fedmq.Experiment(plan, federation.search("adults")).run(1)

    query.write_text("SELECT * FROM visits")
    pytest.raises(ConfigError, lab.owner, "lyon", "dataset", "update", "adults").match("has been edited.*--query")
    assert "adults: 40 rows" in lab.owner("lyon", "dataset", "update", "adults", "--query", query)
    secret.write_text("wrong")
    pytest.raises(DataError, lab.owner, "lyon", "dataset", "update", "adults").match("password authentication failed")
    stored = b"".join(
        path.read_bytes() for name in ("lyon", "ann") for path in (tmp_path / name).rglob("*") if path.is_file()
    )
    assert b"rse%20batt" not in stored + (shown + "".join(capfd.readouterr())).encode()


def test_a_connection_that_breaks_half_way_leaves_the_old_snapshot(server, open_lab, tmp_path):
    lab = open_lab()
    lab.owner(
        "lyon", "dataset", "add", "--name", "visits", *ACCESS, "--database", server.url, "--table", "public.visits"
    )
    before = sorted(lab.homes["lyon"].path.glob("datasets/*"))
    (query := tmp_path / "long.sql").write_text(
        "SELECT n, CASE WHEN n = 150000 THEN pg_terminate_backend(pg_backend_pid()) END "
        "FROM generate_series(1, 300000) n"
    )
    pytest.raises(DataError, lab.owner, "lyon", "dataset", "update", "visits", "--query", query).match("terminating")
    assert sorted(lab.homes["lyon"].path.glob("datasets/*")) == before
    assert lab.connect().search("visits").describe("age").loc["mean", "age"] == 25.5
    assert "visits: 50 rows" in lab.owner("lyon", "dataset", "update", "visits")
