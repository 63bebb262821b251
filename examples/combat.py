"""ComBat harmonisation (Johnson et al. 2007) as an analysis of your own. Each site is a batch.

The sites' scanners shift and stretch each measurement. Two sums give the effects of age and sex and the pooled spread.
Each node then removes its own scanner's effects, and the corrected columns stay there, for a later model. No site's own
figures leave it. The patients are synthetic.
"""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import fedmq

REGIONS = ("frontal", "parietal", "temporal", "occipital", "insula", "cingulate")


class ComBat(fedmq.Analysis):
    features: tuple[str, ...]
    covariates: tuple[str, ...]

    @fedmq.summed
    def products(self, source):
        """Around each site's own means, which is a regression with an intercept for each site."""
        x, y = source.arrays(self.features, self.covariates)
        within = x - x.mean(axis=0)
        return {"xx": within.T @ within, "xy": within.T @ y}

    @fedmq.summed
    def spread(self, source, effects):
        x, y = source.arrays(self.features, self.covariates)
        rest = y - x @ effects
        return {"rows": len(y), "sum": rest.sum(axis=0), "squares": ((rest - rest.mean(axis=0)) ** 2).sum(axis=0)}

    @fedmq.column
    def corrected(self, source, number, effects, mean, deviation):
        x, y = source.arrays(self.features, self.covariates)
        expected = mean + x @ effects
        standard = (y - expected) / deviation
        shift, variance = shrunk(standard)
        return (expected + deviation * (standard - shift) / np.sqrt(variance))[:, number]


def shrunk(standard):
    """A site's shift and variance in each feature, drawn towards those of its other features by empirical Bayes."""
    rows, own_shift, own_variance = len(standard), standard.mean(axis=0), standard.var(axis=0, ddof=1)
    usual_shift, precision = own_shift.mean(), 1 / own_shift.var(ddof=1)
    shape = own_variance.mean() ** 2 / own_variance.var(ddof=1) + 2
    scale, variance = own_variance.mean() * (shape - 1), own_variance
    for _ in range(50):
        shift = (rows * own_shift / variance + precision * usual_shift) / (rows / variance + precision)
        variance = (scale + ((standard - shift) ** 2).sum(axis=0) / 2) / (shape + rows / 2 - 1)
    return shift, variance


def harmonised(cohort, features, covariates):
    """The cohort with a column such as `frontal_combat` for each feature."""
    nodes = cohort.analyse(ComBat(features=features, covariates=covariates))
    products = nodes.products()
    effects = np.linalg.solve(products["xx"], products["xy"])
    total = nodes.spread(effects)
    mean, deviation = total["sum"] / total["rows"], np.sqrt(total["squares"] / total["rows"])
    columns = {f"{name}_combat": nodes.corrected(at, effects, mean, deviation) for at, name in enumerate(features)}
    return cohort.derive(**columns)


def scanned(rows, seed):
    rng = np.random.default_rng(seed)
    age, male, ill = rng.normal(65 + 3 * seed, 8, rows), rng.random(rows) < 0.5, rng.random(rows) < 0.4
    thinning = np.outer(ill, np.linspace(0.25, 0.05, len(REGIONS))) + 0.01 * (age[:, None] - 65)
    scanner = rng.normal(0, 0.3, len(REGIONS)) + rng.uniform(0.08, 0.2) * rng.normal(size=(rows, len(REGIONS)))
    return pd.DataFrame(2.5 + 0.05 * male[:, None] - thinning + scanner, columns=REGIONS).assign(
        age=age, male=male, ill=ill
    )


SITES = {name: scanned(300, seed) for seed, name in enumerate(["north", "east", "south", "west"])}

if __name__ == "__main__":
    with fedmq.simulate(SITES) as federation:
        cohort = harmonised(federation.search("data"), REGIONS, ("age", "male"))
        print(cohort.describe(["frontal", "frontal_combat"], by="node()").xs("mean", level=1).round(2))
        train, test = cohort.without("west"), cohort.only("west")
        for label, features in (("as measured", REGIONS), ("harmonised", [f"{name}_combat" for name in REGIONS])):
            model = train.model(train.fit(LogisticRegression(C=100), "ill", ["age", *features]))
            print(f"Accuracy at a new site, {label}: {model.evaluate('accuracy', on=test).overall['accuracy']:.3f}")
