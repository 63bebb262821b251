"""A dataset while a steward settles how it is read. Nothing of it is stored until they apply it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedmq.node.console import forms
from fedmq.node.datasets import identifying, offering, readers
from fedmq.node.datasets.preview import classes, preview
from fedmq.node.datasets.pseudonyms import Pseudonyms
from fedmq.node.datasets.sources.folders import Converted
from fedmq.node.datasets.tables.column import read_by
from fedmq.node.governance import registration
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.query import Query
from fedmq.node.state.reading import Notes, Reading
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.table import IMAGES, Table
from fedmq.shared.errors import FedmqError

_HIDDEN_BY_ITS_KIND = "a patient's number"
_DOUBTED_BEFORE = "something that identifies patients"


@dataclass
class Draft:
    """`table` is as the file has it, with derived columns, and `offered` as researchers would get it.

    `doubtful` has what each column that may identify patients looks like. `lost` are the columns that the file no
    longer has, each with whether the reading speaks of it. It `has_news` if the steward has yet to see a column.
    Those `hidden_elsewhere` were switched off in another sheet or under another header, which may be chosen again.
    """

    data: Path | Query
    reading: Reading
    old: Dataset | None
    sheets: list[str] = field(default_factory=list)
    notes: Notes = field(default_factory=list)
    table: Table | None = None
    offered: Table | None = None
    doubtful: dict[str, str] = field(default_factory=dict)
    lost: dict[str, bool] = field(default_factory=dict)
    hidden_elsewhere: list[str] = field(default_factory=list)
    has_news: bool = False

    @property
    def has_switches(self) -> bool:
        return self.table is not None and self.table.data_type != IMAGES

    @property
    def classes(self) -> dict[str, int]:
        return classes(self.table) if self.table else {}

    def read(self, seen: Collection[str], doubted: Collection[str], names: Pseudonyms) -> None:
        """As far as it can be. `seen` are the columns that the steward has had a switch for."""
        self.data = data = registration.located(self.data)
        self.sheets = readers.sheets(data) if isinstance(data, Path) else []
        with forms.about("derive"):
            read_by(self.reading.derive.values())
        self.table = readers.read(data, self.reading, self.notes)
        try:
            for name, expression in self.reading.derive.items():
                self.table = offering.with_derived(self.table, name, expression, self.notes)
        except FedmqError:
            self._settle(self.table, seen, doubted)
            raise
        self._settle(self.table, seen, doubted)
        if any(self.lost.values()):
            return
        for name in ("na", "years_from", "text", "number", "upper", "shares", "rename", "categories"):
            with forms.about(name):
                self.table.require(Reading(**{name: vars(self.reading)[name]}).named_columns)
        offered = offering.as_offered(self.table, replace(self.reading, derive={}), names, self.notes)
        if unsettled := registration.unsettled(offered, self.reading):  # A new name can make a column look so.
            self.doubtful |= unsettled
            self._hide(unsettled)
        else:
            self.offered = offered

    def columns(self) -> list[dict[str, Any]]:
        """The preview, with each column's switch."""
        assert self.table
        hidden = set(map(self.table.columns.own, self.reading.hide))
        return [
            row
            | {
                "is_offered": row["column"] not in hidden,
                "looks_like": self.doubtful.get(row["column"]),
                "offered_as": self.reading.offered_name(row["column"]),
            }
            for row in preview(replace(self.table, identifier=None))
        ]

    def new_columns(self) -> list[str]:
        """Those that a lost one could now be called."""
        if not self.table:
            return []
        known = set(map(self.table.columns.own, [*self._known_before(), *self.reading.derive]))
        return [name for name in self.table.columns if name not in known]

    def _settle(self, table: Table, seen: Collection[str], doubted: Collection[str]) -> None:
        """A column that is new to the steward is hidden at first, if it is doubtful or new to the dataset."""
        if table.data_type == IMAGES:
            return
        self.doubtful = {name: _DOUBTED_BEFORE for name in doubted if name in table.columns}
        self.doubtful |= identifying.unsettled(replace(table, identifier=None), Reading())
        self.doubtful |= dict.fromkeys(table.hidden if isinstance(table, Converted) else (), _HIDDEN_BY_ITS_KIND)
        decided = set(map(table.columns.own, [*self.reading.open, self.old and self.old.reading.identifier]))
        unseen = [name for name in table.columns if name not in seen]
        strange = set(self.new_columns() if self.old else ()) - set(table.paths)
        self._hide([name for name in unseen if name not in decided and (name in self.doubtful or name in strange)])
        self.has_news = self.has_news or bool(unseen)
        self._find_lost(table)

    def _find_lost(self, table: Table) -> None:
        present = Spelled(dict.fromkeys([*table.columns, *self.reading.derive]))
        if not self.old:
            self.hidden_elsewhere = [name for name in self.reading.hide if name not in present]
            hide = [name for name in self.reading.hide if name in present]
            identifier = self.reading.identifier if self.reading.identifier in present else None
            self.reading = replace(self.reading, hide=hide, identifier=identifier)
            return
        offered = Spelled(dict.fromkeys(map(self.reading.offered_name, present)))
        gone = [self.old.reading.name_in_file(name) for name in self.old.columns if name not in offered]
        named = [name for name in self.reading.named_columns if name not in present]
        # A flag may spell an offered column otherwise than the file did.
        respelt = Spelled(
            {name: None for name in named if name not in self.reading.hide or name == self.reading.identifier}
        )
        self.lost = {name: False for name in gone if name not in present and name not in respelt and self.new_columns()}
        self.lost |= dict.fromkeys(named, True)

    def _known_before(self) -> list[str]:
        if not self.old:
            return []
        return [*self.old.reading.named_columns, *map(self.old.reading.name_in_file, self.old.columns)]

    def _hide(self, names: Collection[str]) -> None:
        self.reading = self.reading.plus({"hide": list(names)})
        self.has_news = self.has_news or bool(names)
