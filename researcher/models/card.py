"""A model's card (Mitchell et al. 2019), in Markdown: what it is for, what it has seen, and how well it did."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedmq.researcher.models.markdown import code, escaped, interval, number, table
from fedmq.researcher.training import spending
from fedmq.researcher.training.lineage import may_be_best
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.settings import spelled
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.errors import ConfigError
from fedmq.shared.models.description import Description
from fedmq.shared.plans.loading import summary
from fedmq.shared.serde.messages import Preparation
from fedmq.shared.text import listed, shortened

MEASURES = ("Measured on", "Rows", "Metric", "Value", "95% interval")
_MOST_COLUMNS = 500
_NO_USE = (
    "Not stated yet. Say here for which patients and which decisions the model is meant, and for which it is not. It "
    "has been measured only as this card shows."
)
_USE = """\
On a node: the console, or `fedmq node model predict`. In an exported folder, after `pip install -r requirements.txt`:

```python
from predict import load

scores = load().predict(rows)  # a DataFrame with the columns above
```"""


def text(run: Run, description: Description, targets: Sequence[str], intended_use: str) -> str:
    """The same model and the same evaluations always give the same text."""
    manifest, round = run.manifest, description.round
    name = code(summary(run.source).get("PLAN", "Model"))
    sections = {
        "Training data": _data(run, round),
        "Performance": _performance(run, round),
        "Inputs": inputs(description),
        "Outputs": _outputs(run, description, targets),
        "Privacy": _privacy(run, round),
        "Settings": [pairs("Setting", {**manifest.experiment.fields, **manifest.experiment.settings})],
        "Versions": [pairs("Package", {**manifest.versions, "plan (SHA-256)": manifest.experiment.plan})],
    }
    subtitle = f"The model after round {round} of the run `{run.id}`, by {code(manifest.researcher)}."
    return assembled(name, subtitle, intended_use, sections)


def assembled(title: str, subtitle: str, intended_use: str, sections: Mapping[str, Sequence[str]]) -> str:
    if not isinstance(intended_use, str):
        raise ConfigError(f"intended_use must be text, not {intended_use!r}.")
    every = {"Intended use": [escaped(intended_use.strip()) or _NO_USE], **sections, "Use": [_USE]}
    blocks = [f"# {title}", subtitle]
    for heading, paragraphs in every.items():
        blocks += [f"## {heading}", *filter(None, paragraphs)]
    return "\n\n".join(blocks) + "\n"


def _data(run: Run, round: int) -> list[str]:
    records, lineage = run.directory.records[:round], run.manifest.lineage
    datasets = {node: name for ancestor in lineage for node, name in ancestor.datasets.items()}
    datasets |= run.manifest.datasets
    rows, changes = [], []
    for node in sorted({node for record in records for node in record.rows}):
        own = [record for record in records if node in record.rows]
        rows.append([code(node), code(datasets.get(node, "(has left)")), f"{own[-1].rows[node]:,}", str(len(own))])
        if later := [one for one in own if one.revisions[node] != own[0].revisions[node]]:
            changes.append(f"From round {later[0].report.round} on, {code(node)} had other data than at first.")
    holdout = run.settings.holdout
    forks = (
        f"Up to round {one.round} it was the run `{one.id}`, on {listed(map(code, one.datasets), 100)}, with "
        f"{listed(map(code, one.criteria), 100) if one.criteria else 'no criteria'}."
        for one in lineage
    )
    return [
        table(["Site", "Dataset", "Training rows", "Rounds"], rows),
        f"About {holdout:.0%} of the patients were held out, and are not among these." if holdout else "",
        *preparation(run.datasets[0].preparation),
        *changes,
        *forks,
    ]


def preparation(cohort: Preparation) -> list[str]:
    return [
        "Criteria and derived columns:" if cohort.stages else "There were no criteria: every row counted.",
        "\n".join(f"- {code(line)}" for line in cohort.described),
        f"It is part of the study {code(cohort.study.title)}." if cohort.study else "",
    ]


def _performance(run: Run, round: int) -> list[str]:
    """Overall figures only, since a card goes to every site."""
    rows, record = {}, run.directory.records[round - 1]
    if record.validated != [] and may_be_best(run.manifest.lineage, round):  # A fork's changes may have undone them.
        on = "the held-out rows" if record.validated else "the held-out rows of some sites"
        for name, value in record.report.metrics.items():
            rows[on, name] = [code(on), "", code(name), number(value), interval(record.intervals.get(name))]
    for one in (one for one in run.directory.evaluations() if one["round"] == round):
        rows |= measured(one["on"], one)
    if not rows:
        return ["**This model has not been measured.** Call `evaluate` for its round, and export or deliver it again."]
    was_chosen = run.settings.keep_best and round == run.best()
    return [
        table(MEASURES, rows.values()),
        "This round was chosen by the held-out rows, so its figures on those are optimistic." if was_chosen else "",
    ]


def measured(on: str, evaluation: Mapping[str, Any]) -> dict[tuple[str, str], list[str]]:
    """The cells for each metric in the fields of an `Evaluation`, by the rows that it was `on` and by its name."""
    rows, count, intervals = {}, f"{sum(evaluation['rows'].values()):,}", evaluation.get("intervals", {})
    for name, value in evaluation["overall"].items():
        shown = number(value) + (" (estimated)" if name in evaluation["estimated"] else "")
        rows[on, name] = [code(on), count, code(name), shown, interval(intervals.get(name))]
    return rows


def inputs(description: Description) -> list[str]:
    recipe = description.recipe
    fill, scale, categories = Spelled(recipe.fill), Spelled(recipe.scale), Spelled(recipe.categories)
    derived = Spelled({change.name: change for change in description.derivations})
    taken, features = description.inputs, set(description.inputs.features)
    rows = []
    for column in description.setup.columns:
        if features and column.name not in features:
            continue
        name, steps = column.name, ["derived, as above"] if column.name in derived else []
        if name in fill:
            steps.append(f"a gap becomes {code(fill[name]) if isinstance(fill[name], str) else number(fill[name])}")
        if name in scale:
            steps.append(f"less {number(scale[name][0])}, divided by {number(scale[name][1])}")
        if name in categories:
            steps.append(f"one of {listed(map(code, categories[name]), 50)}")
        kind = "file" if name in description.inputs.files else column.type
        shape = " × ".join(map(str, column.shape))
        rows.append([code(name), f"{kind}, {shape}" if shape else kind, "; ".join(steps)])
    return [
        "Give the columns by these names, in the units and labels of the sites' datasets. The model preprocesses them.",
        "A column is derived by site, so say which in an export, with `load(site=...)`."
        if description.is_by_site
        else "",
        f"The scans are in the orientation {code(taken.orientation)}." if taken.orientation else "",
        "" if features else "The plan's `data` takes what it needs of these columns. The outcome may be left out.",
        table(["Column", "Type", "Preprocessing"], rows[:_MOST_COLUMNS]),
        f"model.json has the other {len(rows) - _MOST_COLUMNS:,}." if len(rows) > _MOST_COLUMNS else "",
    ]


def _outputs(run: Run, description: Description, targets: Sequence[str]) -> list[str]:
    labels = description.labels
    named = [values for name, values in labels.categories.items() if not targets or name in targets]
    classes = labels.classes or (named[0] if len(named) == 1 else ())
    return [
        f"It predicts {listed(map(code, targets))}." if targets else "It predicts the target of the plan's `data`.",
        f"Its classes are {listed(map(code, classes), 100)}, in this order." if classes else "",
        f"Each site has its own layers {listed(map(code, run.local))}, so its model is its own." if run.local else "",
    ]


def _privacy(run: Run, round: int) -> list[str]:
    secure = "The sites' updates were added up in a secure sum." if run.settings.secure else ""
    if not (dp := run.settings.dp):
        return ["It was trained without differential privacy, so its weights may reveal training rows.", secure]
    spent = spending.epsilons(run.manifest, run.directory.records)
    exact = [ancestor.round for ancestor in run.manifest.lineage if not ancestor.settings["dp"]]
    return [
        f"It was trained with differential privacy. For each patient, at a delta of {dp.delta:g}, the run has spent:",
        table(["Site", "Epsilon"], ([code(node), number(epsilon)] for node, epsilon in spent.items())),
        f"Up to round {exact[-1]} it had none, and those rounds' data is not covered." if exact else "",
        secure,
    ]


def pairs(heading: str, values: Mapping[str, object]) -> str:
    shown = {key: "yes" if key == "preprocess" else spelled(value) for key, value in values.items() if _is_set(value)}
    return table([heading, "Value"], ([code(key), code(shortened(value))] for key, value in shown.items()))


def _is_set(value: object) -> bool:
    return value is not None and value != []
