"""Four hospitals with too little data each, and what they gain by working together.

The data is scikit-learn's copy of the Wisconsin Diagnostic Breast Cancer set (Wolberg, Street and Mangasarian).
"""

import sys
import tempfile
from typing import Any

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import train_test_split

import fedmq
from fedmq.shared.text import text_table

# Each hospital's benign and malignant training cases: they differ in size, and in whom they see.
_CASES = {"north": (150, 30), "east": (25, 93), "south": (70, 5), "west": (5, 20)}
_IN_THE_STUDY = {"mean radius": "radius", "mean texture": "texture"}


class Screening(fedmq.SklearnPlan):
    def model(self) -> SGDClassifier:
        return SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.1)

    def data(self, source: Any) -> Any:
        return source.arrays(target="malignant")


def run(rounds: int, broker: str) -> None:
    records, train, test = _tables()
    benign, malignant = (train[train.malignant == label] for label in (0, 1))
    hospitals = {}
    for position, (name, counts) in enumerate(_CASES.items()):
        own = pd.concat([benign[: counts[0]], malignant[: counts[1]]])
        benign, malignant = benign[counts[0] :], malignant[counts[1] :]
        hospitals[name] = {"train": own, "test": test[position :: len(_CASES)], "records": records.loc[own.index]}
    where = "a private RabbitMQ and a process for each" if broker == "rabbitmq" else "them in this process"
    print(f"Four hospitals share out {len(train)} patients. Starting {where}.", file=sys.stderr)

    rows = [["trained on", "patients", "malignant", "accuracy", "auc"]]

    def report(label: str, table: pd.DataFrame, accuracy: float, auc: float) -> None:
        rows.append([label, str(len(table)), f"{table.malignant.mean():.0%}", f"{accuracy:.3f}", f"{auc:.3f}"])

    with fedmq.simulate(hospitals, broker=broker) as federation:
        cohort, unseen = federation.search("train"), federation.search("test")
        runs = [(f"{name} alone", cohort.only(name), tables["train"]) for name, tables in hospitals.items()]
        for label, members, table in [*runs, ("federated", cohort, train)]:
            experiment = fedmq.Experiment(Screening(), members, batch_size=16)
            experiment.run(rounds, progress=members is cohort)
            report(label, table, **experiment.evaluate("accuracy", "auc", on=unseen).overall)
        exact = cohort.fit(estimator := LogisticRegression(solver="newton-cholesky", tol=1e-10), "malignant")
        study = _study(federation.search("records"))

    pooled = estimator.fit(train.drop(columns="malignant"), train.malignant)
    for label, model in (("federated exactly", exact), ("pooled in one place", pooled)):
        scores = model.decision_function(test.drop(columns="malignant"))
        report(label, train, accuracy_score(test.malignant, scores > 0), roc_auc_score(test.malignant, scores))
    print(f"\nEach model, measured on the same {len(test)} unseen patients:\n\n{text_table(rows)}\n")
    print(
        f'"federated" takes {rounds} rounds of gradient steps. "federated exactly" is `cohort.fit`, from secure sums:'
    )
    print(f"its coefficients are within {abs(exact.coef_ - pooled.coef_).max():.0e} of the pooled ones.\n\n{study}")


def _study(everyone: fedmq.Cohort) -> str:
    with tempfile.TemporaryDirectory() as directory:
        cohort = everyone.study(directory, title="Nuclei and malignancy").where("radius >= 10")
        flow, table = cohort.flow(), cohort.table_one(list(_IN_THE_STUDY.values()), by="malignant")
        fit = cohort.glm(formula="malignant ~ radius + texture")
    parts = ("A short study of the same patients, in secure sums:", flow, table.to_string(), fit)
    return "\n\n".join(map(str, parts))


def _tables() -> tuple[pd.DataFrame, ...]:
    """A few columns as they were measured, and all of them standardised, to train and to test on."""
    features, benign = load_breast_cancer(return_X_y=True, as_frame=True)
    train, test = train_test_split(features, test_size=0.3, stratify=benign, random_state=0)
    records = features[list(_IN_THE_STUDY)].rename(columns=_IN_THE_STUDY)
    standardised = ((part - train.mean()) / train.std() for part in (train, test))
    return tuple(part.assign(malignant=1 - benign) for part in (records, *standardised))
