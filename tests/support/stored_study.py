"""The study in the archives of the releases. It must stay as it is, or their records no longer fit it."""

TERMS = {"title": "A stored study", "purpose": "To be opened by later releases.", "until": "2999-12-31"}


def analysis(study):
    cohort = study.where("a + b > -2").derive(high="c > 0")
    return {
        "rows": cohort.flow()["rows"].tolist(),
        "means": cohort.describe(["a", "value"]).loc["mean"].tolist(),
        "coefficients": cohort.glm(formula="value ~ a + high", family="gaussian").params.tolist(),
    }
