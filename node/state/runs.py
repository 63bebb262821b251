"""The runs that a node takes part in: how far each has come, and who has stopped it.

A run's `mark` is its latest round, which keeps earlier requests from being replayed. Its researcher cancels its
attempts up to a number. Its owner stops it until they lift that.
"""

import time
from dataclasses import dataclass

from fedmq.node.state.database import Database
from fedmq.shared.errors import PolicyError, ProtocolError, RoundError
from fedmq.shared.serde.messages import Assignment, Failure, Request, Train

FORGOTTEN = 2**62  # a mark above every round
_LIFTING = "and lifts that in the console or with `fedmq node run cancel {} --lift`."
BY_RESEARCHER = Failure("RoundError", "The run was cancelled. Running it again continues from its last round.")


@dataclass(frozen=True)
class Run:
    """`researcher` is a login, and `plan` a hash. `quiet` counts the seconds of service since it was last `seen`.

    `dataset` is empty until it trains.
    """

    researcher: str
    run: str
    mark: int
    threads: int
    cancelled: int
    seen: float
    quiet: float
    stopped: bool
    plan: str
    dataset: str

    @property
    def key(self) -> tuple[str, str]:
        return self.researcher, self.run

    @property
    def is_forgotten(self) -> bool:
        return self.mark == FORGOTTEN


class Runs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find(self, researcher: str, run: str) -> Run | None:
        return next(iter(self._select("(researcher, run) = (?, ?)", researcher, run)), None)

    def all(self) -> list[Run]:
        """One that is forgotten is listed for as long as it is stopped, so that this can be lifted."""
        return self._select("mark != ? OR stopped", FORGOTTEN)

    def open(self, researcher: str, run: str, threads: int) -> None:
        """Its threads are fixed when a run first comes, since sums depend on how they are split among them."""
        self._database.execute(
            "INSERT INTO runs (researcher, run, mark, threads, seen) VALUES (?, ?, 0, ?, ?) "
            "ON CONFLICT (researcher, run) DO UPDATE SET seen = excluded.seen, quiet = 0",
            *(researcher, run, threads, time.time()),
        )

    def note_work(self, researcher: str, run: str, plan: str, trains_on: str) -> None:
        """The first of each stays. A run may be measured on other datasets than the one that it trains on."""
        self._database.execute(
            "UPDATE runs SET plan = coalesce(nullif(plan, ''), ?), dataset = coalesce(nullif(dataset, ''), ?) "
            "WHERE (researcher, run) = (?, ?)",
            *(plan, trains_on, researcher, run),
        )

    def threads(self, researcher: str, run: str) -> int:
        query = "SELECT threads FROM runs WHERE (researcher, run) = (?, ?)"
        return self._database.execute(query, researcher, run)[0]["threads"]

    def set_mark(self, researcher: str, run: str, mark: int) -> None:
        self._database.execute("UPDATE runs SET mark = ? WHERE (researcher, run) = (?, ?)", mark, researcher, run)

    def age(self, served_seconds: float) -> None:
        self._database.execute("UPDATE runs SET quiet = quiet + ? WHERE mark != ?", served_seconds, FORGOTTEN)

    def cancel(self, researcher: str, run: str, until: int, threads: int) -> None:
        """Remember its researcher's cancellation, also of a run that has yet to arrive."""
        with self._database.transaction():
            self.open(researcher, run, threads)
            update = "UPDATE runs SET cancelled = max(cancelled, ?) WHERE (researcher, run) = (?, ?)"
            self._database.execute(update, until, researcher, run)

    def require_current(self, researcher: str, request: Request, of_a_round: bool = True) -> None:
        """Refuse a request that a cancellation has overtaken, or one `of_a_round` that a later round has."""
        if not (run := self.find(researcher, request.ticket.run)):
            return
        if request.attempt <= run.cancelled:
            raise RoundError(BY_RESEARCHER.message)
        if run.is_forgotten:
            raise RoundError(
                "This node has forgotten this run: it was removed, or quiet for keep_runs_days. Go on with "
                "`experiment.fork(new_directory, afresh=True)`."
            )
        if of_a_round and request.ticket.round < run.mark:
            raise RoundError(
                f"This run is already at round {run.mark} here, so round {request.ticket.round} is stale or replayed. "
                "If the run directory is an old copy, go on with `experiment.fork(new_directory, afresh=True)`."
            )

    def set_stopped(self, researcher: str, run: str, stopped: bool) -> None:
        update = "UPDATE runs SET stopped = ? WHERE (researcher, run) = (?, ?)"
        self._database.execute(update, stopped, researcher, run)

    def is_stopped(self, researcher: str, run: str) -> bool:
        return bool(self._select("(researcher, run) = (?, ?) AND stopped", researcher, run))

    def require_not_stopped(self, researcher: str, run: str, assignment: Assignment) -> None:
        """Nor may a new run go on from the state of one that is."""
        for name in filter(None, (run, assignment.base_run)):
            if self.is_stopped(researcher, name):
                raise PolicyError(f"Its owner cancelled this run, {_LIFTING.format(name)}")

    def require_allowed(self, researcher: str, request: Request) -> None:
        """A run keeps to its plan and its dataset, so that a stop also holds against beginning those anew."""
        assignment, plan = next(iter(request.assignments.values())), request.setup and request.setup.plan_hash
        self.require_not_stopped(researcher, request.ticket.run, assignment)
        if not plan:
            return
        own, trains = self.find(researcher, request.ticket.run), isinstance(request.command, Train)
        if own and (own.plan not in ("", plan) or (trains and own.dataset not in ("", assignment.dataset))):
            raise ProtocolError("This run began with another plan or dataset. Begin a new run.")
        if own and (own.plan, own.dataset) == (plan, assignment.dataset):
            return
        where = "researcher = ? AND stopped AND plan = ? AND dataset IN ('', ?)"
        for stopped in self._select(where, researcher, plan, assignment.dataset):
            raise PolicyError(f"Its owner cancelled a run of this plan on this dataset, {_LIFTING.format(stopped.run)}")

    def _select(self, where: str, *values: object) -> list[Run]:
        return [
            Run(**row) for row in self._database.execute(f"SELECT * FROM runs WHERE {where} ORDER BY rowid", *values)
        ]
