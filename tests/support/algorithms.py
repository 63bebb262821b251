"""A researcher's script, `python -m support.algorithms HOME NAME`, which takes long enough to be killed in."""

import hashlib
import sys

import numpy as np
from sklearn.linear_model import LogisticRegression

import fedmq
from support import FEATURES, table
from support.analyses import Least, solved

TREES, DEPTH = 100, 1


def trees(cohort):
    return cohort.boost("value", FEATURES, trees=TREES, depth=DEPTH, min_leaf=70).predict(table(100, 9)).to_numpy()


def estimator(cohort):
    return np.array([cohort.fit(LogisticRegression(C=C), "y", FEATURES).coef_ for C in np.geomspace(0.01, 1, 15)])


def analysis(cohort):
    errors = cohort.derive(error=cohort.analyse(Least()).residual(np.ones(3))).analyse(Least(target="error"))
    return np.array([solved(errors.gram(centre)) for centre in np.linspace(0, 1, 100)])


def bits(name, cohort):
    return hashlib.sha256(globals()[name](cohort).tobytes()).hexdigest()


if __name__ == "__main__":
    with fedmq.connect(sys.argv[1]) as federation:
        found = federation.search("heart", nodes=["lyon", "nice", "oslo"])
        print("started", flush=True)
        print(bits(sys.argv[2], found))
