"""A DuckDB that can reach nothing, and that gives the same bits on any machine."""

from functools import lru_cache

import duckdb

from fedmq.shared.data.expressions.writing import quoted

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "threads": 1,
    "async_threads": 0,
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # With these two, a division by zero is NULL.
    "ieee_floating_point_ops": False,
    "error_on_division_by_zero": False,
}


def cursor(zone: str = "UTC") -> duckdb.DuckDBPyConnection:
    """One for each use, since threads cannot share one. It reads times by the clock of `zone`."""
    return _database(zone).cursor()


@lru_cache(4)
def _database(zone: str) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config=_SETTINGS)
    database.execute(f"SET GLOBAL TimeZone = {quoted(zone)}")
    database.execute("SET GLOBAL Calendar = 'gregorian'")  # The default follows the machine's locale.
    database.execute("SET GLOBAL enable_external_access = false")
    database.execute("SET GLOBAL lock_configuration = true")
    return database
