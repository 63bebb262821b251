"""The runs that a node takes part in: how far each has come, and who has stopped it.

A run's `mark` is its latest round, which keeps earlier requests from being replayed. Its researcher cancels its
attempts up to a number. Its owner stops it until they lift that.
"""

import time
from dataclasses import dataclass

from fedmq.node.state.database import Database
from fedmq.shared.errors import PolicyError, RoundError
from fedmq.shared.serde.messages import Assignment, Failure, Request

FORGOTTEN = 2**62  # a mark above every round
BY_RESEARCHER = Failure("RoundError", "The run was cancelled. Running it again continues from its last round.")


@dataclass(frozen=True)
class Run:
    """`researcher` is a login, and `plan` a hash. `quiet` counts the seconds of service since it was last `seen`."""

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

    def note_work(self, researcher: str, run: str, plan: str, dataset: str, trains: bool) -> None:
        """It goes by what it trains on, and until then by its first request. It may be measured on other datasets."""
        self._database.execute(
            "UPDATE runs SET plan = ?, dataset = ? "
            "WHERE (researcher, run) = (?, ?) AND NOT stopped AND (? OR plan = '')",
            *(plan, dataset, researcher, run, trains),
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

    def require_not_stopped(self, researcher: str, run: str, assignment: Assignment, plan: str = "") -> None:
        """Nor may a new run go on from a stopped one's state, or begin its `plan` on its dataset anew."""
        work = (plan, assignment.dataset)
        for stopped in self._select("researcher = ? AND stopped", researcher):
            lifting = f"and lifts that in the console or with `fedmq node run cancel {stopped.run} --lift`."
            if stopped.run in (run, assignment.base_run):
                raise PolicyError(f"Its owner cancelled this run, {lifting}")
            if plan and work == (stopped.plan, stopped.dataset):
                own = self.find(researcher, run)
                if not own or (own.plan, own.dataset) != work:
                    raise PolicyError(f"Its owner cancelled a run of this plan on this dataset, {lifting}")

    def _select(self, where: str, *values: object) -> list[Run]:
        return [
            Run(**row) for row in self._database.execute(f"SELECT * FROM runs WHERE {where} ORDER BY rowid", *values)
        ]
