from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from fedmq import DataError
from fedmq.node.datasets import readers
from support.formats import read


def test_arrays_and_never_pickles(tmp_path):
    np.savez(tmp_path / "scans.npz", image=np.ones((4, 2, 2), np.uint8), label=np.array(list("abba"), "S"))
    table = readers.read(tmp_path / "scans.npz")
    assert (table.columns["image"].values.shape, table.columns["label"].categories) == ((4, 2, 2), ["a", "b"])
    for arrays, problem in (({"x": np.array([{}])}, "could run code"), ({"x": np.ones(2), "y": np.ones(3)}, "lengths")):
        np.savez(tmp_path / "bad.npz", **arrays)
        with pytest.raises(DataError, match=problem):
            readers.read(tmp_path / "bad.npz")


def test_tensors_and_nothing_that_could_run(tmp_path):
    x, y, path = torch.ones(4, 2, 3), torch.arange(4), tmp_path / "data.pt"
    for content in (torch.utils.data.TensorDataset(x, y), (x, y[:, None]), {"x": x.bfloat16(), "y": y}):
        torch.save(content, path, _use_new_zipfile_serialization=isinstance(content, dict))
        assert {name: s.values.shape for name, s in readers.read(path).columns.items()} == {"x": (4, 2, 3), "y": (4,)}
    torch.save({"x": x, "code": print}, path)
    with pytest.raises(DataError, match="could run code"):
        readers.read(path)


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (pa.array([912345671000000103, None]), {}, ["912345671000000103", None]),
        (pa.array([Decimal("-99.000"), Decimal("0.100")]), {}, [None, 0.1]),
        (pa.array([-99, 1.5], pa.float32()), {}, [None, 1.5]),
        (pa.array([datetime(9999, 12, 31)]), {"flavor": "spark", "store_schema": False}, [datetime(9999, 12, 31)]),
        (
            pa.array(["x", None, "y"]),
            {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
            ["x", None, "y"],
        ),
        (pa.array(["x", "y", None, "x"], pa.large_string()), {"row_group_size": 1}, ["x", "y", None, "x"]),
        (pa.array([0], pa.timestamp("us", "Mars/Olympus")), {}, [datetime(1970, 1, 1)]),
        (pa.array([b"x", None]), {}, ["x", None]),
        (pa.array([3, 4, 3]).dictionary_encode(), {}, [3, 4, 3]),
        (pa.array([], pa.string()), {}, []),
        (pa.nulls(2), {}, [None, None]),
    ],
)
def test_parquets_types(tmp_path, array, options, expected):
    pq.write_table(pa.table({"a.b": array}), tmp_path / "table", **options)
    assert read(tmp_path / "table", na=["-99"])["a.b"][1] == expected


def test_a_time_that_stands_for_infinity_is_refused(tmp_path):
    pq.write_table(pa.table({"until": pa.array([2**63 - 1], pa.timestamp("ms"))}), tmp_path / "table")
    pytest.raises(DataError, read, tmp_path / "table").match("outside the years 1 to 9999")


def test_an_index_of_pandas_is_a_column_if_it_has_a_name(tmp_path):
    frame = pd.DataFrame({"x": [1.5, 2.5], "patient": ["b", "a"]})
    for saved, names in (
        (frame.set_index("patient"), ["patient", "x"]),
        (frame.rename_axis("n"), ["n", "x", "patient"]),
    ):
        saved.to_parquet(tmp_path / "table")
        assert {name: values for name, (_, values) in read(tmp_path / "table").items()} == saved.reset_index()[
            names
        ].to_dict("list")


def test_what_only_pandas_knows_of_a_file(tmp_path):
    frame = pd.DataFrame({"site": list("abab"), "month": pd.period_range("2024-01", periods=4, freq="M")})
    frame.rename_axis("patient").to_parquet(tmp_path, partition_cols=["site"])
    assert read(tmp_path) == {
        "month": ("text", ["2024-01", "2024-03", "2024-02", "2024-04"]),
        "site": ("text", list("aabb")),
    }


def test_a_partitioned_folder(tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3, 4], "site": ["007", "007", "A/B", None], "year": [2023, 2024, 2024, 2024]})
    pq.write_to_dataset(pa.Table.from_pandas(frame), tmp_path, ["site", "year"])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "_temporary").mkdir()
    frame.to_parquet(tmp_path / "_temporary" / "part.parquet")
    found = read(tmp_path)
    assert {name: values for name, (_, values) in found.items()} == frame.to_dict("list")
    assert found["year"][0] == "integer"
    part = next(tmp_path.glob("site=007/*/*"))
    pd.DataFrame({"x": [1], "y": [2]}).to_parquet(part)
    pytest.raises(DataError, read, tmp_path).match("Only one of .* has 'y'")
    pd.DataFrame({"x": ["one"]}).to_parquet(part)
    pytest.raises(DataError, read, tmp_path).match("different types in the column 'x'")
    part.write_bytes(part.read_bytes()[:-9])
    pytest.raises(DataError, read, tmp_path).match(f"{part.name} is cut short")
    (tmp_path / "_delta_log").mkdir()
    pytest.raises(DataError, read, tmp_path).match("deleted rows")
