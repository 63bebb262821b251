"""How a cohort's rows and columns are made from a dataset, and the study that it belongs to."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, astuple, dataclass, field, replace
from datetime import date
from typing import Any, get_args

from fedmq.shared.errors import require
from fedmq.shared.text import is_name, shortened

MAX_STAGES = 200
MAX_FOLDS = 100
MAX_TITLE, MAX_PURPOSE = 300, 10_000  # characters. A reference may be as long as a title.


@dataclass(frozen=True)
class Where:
    """Keeps the rows for which an SQL expression is true."""

    expression: str

    def __str__(self) -> str:
        return self.expression


@dataclass(frozen=True)
class Fold:
    """Keeps the rows of one of so many `folds` if it is `held_out`, and otherwise those of all the others."""

    folds: int
    number: int
    held_out: bool

    def __post_init__(self) -> None:
        require(self.number < self.folds <= MAX_FOLDS, "A fold is malformed.")

    def __str__(self) -> str:
        return f"{'in' if self.held_out else 'outside'} fold {self.number + 1} of {self.folds}"


@dataclass(frozen=True)
class Derive:
    """Adds or replaces a column, by one SQL expression or by one for each node."""

    name: str
    expression: str = ""
    by_node: dict[str, str] = field(default_factory=dict)

    def expression_at(self, node: str) -> str | None:
        """None where the column stays as it is."""
        return self.by_node.get(node) if self.by_node else self.expression

    def __str__(self) -> str:
        by_node = "; ".join(f"{expression} at {node}" for node, expression in sorted(self.by_node.items()))
        return f"{self.name} = {by_node or self.expression}"


@dataclass(frozen=True)
class Predict:
    """Adds or replaces a column, by a fitted model in JSON. One with a term for the node is `by_site`."""

    name: str
    model: str
    by_site: bool = False

    def __str__(self) -> str:
        return f"{self.name} = the output of the model {hashlib.sha256(self.model.encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class Apply:
    """Adds or replaces a column, by a `step` of the analysis in `source`, which sees these `columns`.

    `call` has the step's arguments, in Base64.
    """

    name: str
    source: str
    step: str
    columns: tuple[str, ...]
    call: str

    def __post_init__(self) -> None:
        require(self.source and self.columns and is_name(self.step), "The column of an analysis is malformed.")
        object.__setattr__(self, "columns", tuple(self.columns))  # JSON gives a list.

    def __str__(self) -> str:
        analysis, arguments = (hashlib.sha256(text.encode()).hexdigest()[:12] for text in (self.source, self.call))
        return f"{self.name} = the step {self.step} of the analysis {analysis}, with the arguments {arguments}"


Derivation = Derive | Predict | Apply
Change = Where | Fold | Derivation


@dataclass(frozen=True)
class Stage:
    change: Change


@dataclass(frozen=True)
class Study:
    """What an owner decides on. `until` is its last day, as YYYY-MM-DD."""

    title: str
    purpose: str
    reference: str
    columns: tuple[str, ...]
    until: str
    exact_times: bool

    def __post_init__(self) -> None:
        fits = (
            0 < len(self.title) <= MAX_TITLE and len(self.reference) <= MAX_TITLE and len(self.purpose) <= MAX_PURPOSE
        )
        is_day = date.fromisoformat(self.until).isoformat() == self.until and "2000" < self.until < "9999"
        require(fits and is_day, "A study is malformed.")

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Study:
        return cls(**{**stored, "columns": tuple(stored["columns"])})

    def id(self, researcher: str, dataset: str) -> str:
        """Of one researcher's request to do it on one dataset. Other terms are another study."""
        return hashlib.sha256(json.dumps([astuple(self), researcher, dataset]).encode()).hexdigest()


@dataclass(frozen=True)
class Preparation:
    """The `stages` apply in order. Under a `study`, they begin with only the columns that it names."""

    stages: tuple[Stage, ...] = ()
    study: Study | None = None

    def __post_init__(self) -> None:
        require(len(self.stages) <= MAX_STAGES, f"A cohort has at most {MAX_STAGES} criteria and derived columns.")

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Preparation:
        kinds = {kind.__name__: kind for kind in get_args(Change)}
        changes = (kinds[kind](**arguments) for kind, arguments in stored["stages"])
        return cls(study=stored["study"] and Study.restored(stored["study"])).with_changes(changes)

    def stored(self) -> dict[str, object]:
        stages = [[type(change).__name__, asdict(change)] for change in self.changes]
        return {"stages": stages, "study": self.study and asdict(self.study)}

    @property
    def changes(self) -> list[Change]:
        return [stage.change for stage in self.stages]

    def with_changes(self, changes: Iterable[Change]) -> Preparation:
        return replace(self, stages=tuple(map(Stage, changes)))

    @property
    def criteria(self) -> list[Where | Fold]:
        return [change for change in self.changes if isinstance(change, Where | Fold)]

    @property
    def applied(self) -> list[Apply]:
        return [change for change in self.changes if isinstance(change, Apply)]

    @property
    def applies_between_criteria(self) -> bool:
        """Whether an analysis makes a column from other rows than all, or than those that are kept in the end."""
        places = [at for at, change in enumerate(self.changes) if isinstance(change, Where | Fold)]
        return bool(places) and any(isinstance(change, Apply) for change in self.changes[places[0] : places[-1]])

    @property
    def by_site(self) -> bool:
        """Whether it treats the nodes differently, and so could put one site's own sums into a total."""
        return any(
            (isinstance(change, Derive) and change.by_node) or (isinstance(change, Predict) and change.by_site)
            for change in self.changes
        )

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.stored(), sort_keys=True).encode()).hexdigest()

    def selecting(self) -> Preparation:
        """Only as much as decides which rows are kept."""
        last = max((at for at, change in enumerate(self.changes, 1) if isinstance(change, Where | Fold)), default=0)
        return replace(self, stages=self.stages[:last])

    @property
    def expressions(self) -> list[str]:
        """A line for each criterion and column that the researcher has written, with nothing left out."""
        return [f"{_verb(change)} {change}" for change in self.changes if isinstance(change, Where | Derive)]

    @property
    def described(self) -> list[str]:
        """A line for each stage, for people to read."""
        return [f"{_verb(change)} {shortened(str(change))}" for change in self.changes]

    def __str__(self) -> str:
        return ", ".join(f"{_verb(change)} {change}" for change in self.changes)


def _verb(change: Change) -> str:
    return "where" if isinstance(change, Where | Fold) else "with"
