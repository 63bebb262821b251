"""A survival study at three sites that differ in size and in their patients."""

import numpy as np
import pandas as pd


def clinic(rows, seed):
    rng = np.random.default_rng(seed)
    age, dose = rng.normal(55 + 4 * seed, 10, rows).round(), rng.gamma(2, 1, rows)
    arm, stage = rng.choice(["placebo", "drug"], rows), rng.choice(["I", "II", "III"], rows)
    risk = 0.03 * (age - 60) - 0.6 * (arm == "drug") + 0.5 * (stage == "III") + 0.1 * dose
    survives, followed = rng.exponential(20 * np.exp(-risk)), rng.uniform(1, 60, rows)
    return pd.DataFrame(
        {
            "age": age.astype(int),
            "dose": np.where(rng.random(rows) < 0.1, np.nan, dose),
            "stamp": 1.7e9 + rng.normal(0, 0.5, rows),
            "arm": arm,
            "stage": stage,
            "months": np.ceil(np.minimum(survives, followed)),
            "died": (survives <= followed).astype(int),
            "visits": rng.poisson(np.exp(0.5 + risk)),
        }
    )


def clinics():
    return {"lyon": clinic(400, 0), "nice": clinic(650, 1), "oslo": clinic(500, 2)}


def pooled():
    return pd.concat([frame.assign(site=name) for name, frame in clinics().items()], ignore_index=True)


def study_sites():
    """With patients of several rows, wards within the sites, regions that span them, weights and competing causes."""
    sites = {}
    for seed, (name, rows) in enumerate({"lyon": 420, "nice": 900, "oslo": 600}.items()):
        frame, rng = clinic(rows, seed).drop(columns="stamp"), np.random.default_rng(10 + seed)
        patient = np.sort(rng.integers(0, rows * 3 // 4, rows))
        ward, own = patient % 6, rng.normal(0, 1, rows)[patient]
        died = np.where(rng.random(rows) < 0.06 * ward, 0, frame.died)
        sites[name] = frame.assign(
            patient=1000 * seed + patient,
            ward=[f"{name} {number}" for number in ward],
            region=rng.choice(list("ABCDEFG"), rows),
            frail=rng.random(rows) < 0.4,
            w=rng.gamma(4, 0.25, rows),
            months=(frame.months - rng.integers(0, 2, rows) / 2),
            died=died,
            cause=np.where(died, rng.choice(["heart", "other"], rows), "none"),
            change=rng.normal(seed + 0.4 * ward + 0.02 * frame.age + (frame.arm == "drug") * (1 + 0.7 * seed), 1) + own,
        )
    return sites


SITES = study_sites()
POOLED = pd.concat([frame.assign(site=name) for name, frame in SITES.items()], ignore_index=True)
COMPLETE = POOLED.dropna().reset_index(drop=True)
