"""Mistakes in an export are found, and honest differences between the sites' patients are not."""

import numpy as np
import pandas as pd

from fedmq import Policy
from support import shared


def site(rows, seed, age=62, severity=0.0):
    rng = np.random.default_rng(seed)
    stages = np.array([4, 3, 2, 1.0]) ** (1 - 2 * severity)
    return pd.DataFrame(
        {
            "age": rng.normal(age, 4 + age / 8, rows).round().clip(0),
            "pressure": rng.normal(130 + 20 * severity, 18, rows).round(),
            "weight": rng.normal(76 - 8 * severity, 15, rows).round(1),
            "fever": rng.normal(37 + severity, 0.6, rows).round(1),
            "crp": rng.lognormal(2 + 1.5 * severity, 1, rows).round(1),
            "change": rng.normal(2 * severity, 3, rows),
            "packs": np.where(rng.random(rows) < 0.5, 0, rng.integers(1, 60, rows)),
            "glucose": np.where(rng.random(rows) < 0.05 + 0.1 * severity, np.nan, rng.lognormal(1.7, 0.25, rows)),
            "sex": rng.choice(["female", "male"], rows, p=[0.5 - 0.3 * severity, 0.5 + 0.3 * severity]),
            "stage": rng.choice(["stage I", "stage II", "stage III", "stage IV"], rows, p=stages / stages.sum()),
            "smoker": rng.integers(2, size=rows),
            "grade": rng.integers(1, 4, rows),
            "hospital": f"hospital {seed}",
        }
    )


def sites():
    return {"lyon": site(400, 0), "nice": site(900, 1, 74, 1.0), "oslo": site(250, 2, 45, 0.3), "graz": site(120, 3)}


def test_case_mix_is_no_finding(simulate):
    children, women = site(300, 4, age=8), site(300, 5).query("sex == 'female' and stage != 'stage IV'")
    for frames in (
        sites(),
        sites() | {"bern": children, "linz": women},
        {"lyon": site(400, 0), "nice": site(60, 1, 80, 1.0)},
    ):
        assert simulate(frames).search().compare_sites().to_dict("records") == []


def test_each_kind_of_mistake_is_found_at_its_site(simulate):
    frames = sites()
    frames["lyon"] = frames["lyon"].eval("pressure = pressure / 7.5").replace({"sex": {"female": "F", "male": "M"}})
    frames["lyon"].loc[:19, "weight"], frames["lyon"].loc[:9, "grade"] = 999, 9
    frames["nice"] = (
        frames["nice"].eval("glucose = 18 * glucose").eval("fever = 1.8 * fever + 32").eval("smoker = smoker + 1")
    )
    frames["nice"].loc[:29, "age"], frames["nice"].loc[:29, "sex"] = -1, "femal"
    frames["oslo"] = (
        frames["oslo"].eval("weight = 2.2 * weight").assign(grade=lambda rows: "G" + rows.grade.astype(str))
    )
    frames["oslo"].loc[:149, "crp"], frames["oslo"].loc[:14, "pressure"] = np.nan, 0
    frames["graz"] = frames["graz"].drop(columns="packs").assign(stage=lambda rows: rows.stage.str.upper())
    found = simulate(frames).search().compare_sites()
    expected = {
        ("pressure", "lyon"): "other units",
        ("sex", "lyon"): "'F', 'M'",
        ("weight", "lyon"): "999",
        ("grade", "lyon"): "9 lies far",
        ("glucose", "nice"): "other units",
        ("fever", "nice"): "other units",
        ("smoker", "nice"): "labels 2",
        ("age", "nice"): "-1 lies far",
        ("sex", "nice"): "another spelling of 'female'",
        ("weight", "oslo"): "other units",
        ("grade", "oslo"): "text here, and numbers elsewhere",
        ("crp", "oslo"): "missing in 60%",
        ("pressure", "oslo"): "0 lies far",
        ("packs", "graz"): "lacks this column",
        ("stage", "graz"): "count as the same",
    }
    assert list(found) == ["column", "node", "finding"]
    assert sorted(zip(found["column"], found.node, strict=True)) == sorted(expected)
    assert all(expected[column, node] in finding for column, node, finding in found.itertuples(index=False))


def test_units_with_another_zero_a_day_for_no_date_and_another_word_are_found(simulate):
    for seed in range(4):
        rng, frames = np.random.default_rng(seed), {}
        for name, rows in {"lyon": 400, "nice": 300, "oslo": 200}.items():
            diagnosed = pd.to_datetime(rng.integers(1935, 2000, rows).astype(str))  # Only the year is told, also 1970.
            frames[name] = pd.DataFrame({"hba1c": rng.normal(7, 1.2, rows), "diagnosed": diagnosed})
            frames[name]["smoker"] = rng.choice(["never", "former", "current"], rows)
        frames["oslo"] = frames["oslo"].eval("hba1c = (hba1c - 2.15) * 10.929")
        frames["nice"].loc[:29, "diagnosed"] = pd.Timestamp("1900-01-01")
        frames["lyon"] = frames["lyon"].replace({"smoker": {"former": "ex"}})
        found = simulate(frames).search().compare_sites()
        assert found[["column", "node"]].to_numpy().tolist() == [
            ["hba1c", "oslo"],
            ["diagnosed", "nice"],
            ["smoker", "lyon"],
        ]
        assert "1900-01-01 lies far" in found.finding[1] and "'ex', where nice has 'former'" in found.finding[2]


def test_of_two_sites_the_smaller_is_named(simulate):
    frames = {"lyon": site(400, 0), "nice": site(100, 1).eval("glucose = 18 * glucose")}
    assert simulate(frames).search().compare_sites()[["column", "node"]].to_numpy().tolist() == [["glucose", "nice"]]


def test_what_few_patients_have_is_not_named_and_a_node_may_give_nothing(simulate):
    frames = sites() | {"tiny": site(3, 7).assign(age="old")}
    frames["lyon"].loc[:3, "weight"], frames["lyon"].loc[:3, "sex"] = 999, "femal"
    found = simulate(frames).search().compare_sites()
    assert found[["column", "node"]].to_numpy().tolist() == [["age", "tiny"]] and found.attrs["not compared"] == [
        "tiny"
    ]
    assert len(simulate(sites(), Policy(require_secure=True)).search().compare_sites().attrs["not compared"]) == 4


def test_the_heart_data_has_zero_for_a_cholesterol_that_was_not_measured(simulate):
    columns = [
        "age",
        "sex",
        "cp",
        "trestbps",
        "chol",
        "fbs",
        "restecg",
        "thalach",
        "exang",
        "oldpeak",
        "slope",
        "ca",
        "thal",
        "num",
    ]
    files = {
        name: shared("data", "heart", f"processed.{name}.data")
        for name in ("cleveland", "hungarian", "switzerland", "va")
    }
    found = (
        simulate({name: pd.read_csv(path, names=columns, na_values="?") for name, path in files.items()})
        .search()
        .compare_sites()
    )
    others = found[~found.finding.str.contains("missing in")]
    assert others[["column", "node"]].to_numpy().tolist() == [["chol", "switzerland"], ["chol", "va"]]
