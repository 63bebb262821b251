"""What a node does with each command, in one table. A new command is a new row."""

import enum
from dataclasses import dataclass

from fedmq.shared.serde.messages import (
    ANALYSIS,
    Cancel,
    Compute,
    Deliver,
    Gradients,
    Masking,
    OpenSession,
    Ping,
    Propose,
    Remote,
    Remove,
    Request,
    Search,
    Settle,
    Submit,
    Train,
)


class Runner(enum.Enum):
    INBOX = "answered at once, with no job"
    OBJECTS = "the researcher's worker for remote objects"
    CONSUMER = "a job in the consumer, which has the keys"
    TABLE_WORKER = "a job in a worker that has the table, and runs no researcher's code"
    ANALYSIS_WORKER = "a job in a worker that runs the steps of an analysis"
    PLAN_WORKER = "a job in a worker that has loaded the plan"


@dataclass(frozen=True, kw_only=True)
class Rule:
    """How one command is treated.

    `use` is what its dataset must allow. With None, any use will do, or the command has no dataset.
    `approval`: it waits until the owner has approved its plan.
    `sums`: it releases sums over patients, so it may be secure, and under require_secure it must be.
    `with_dp`: a run with `dp` may ask for it. `under_budget`: such a run may also on a dataset with a budget.
    `journaled`: it changes a run, so its request and its one reply are stored.
    """

    name: str
    runner: Runner
    use: str | None = None
    approval: bool = False
    sums: bool = False
    with_dp: bool = False
    under_budget: bool = False
    journaled: bool = False

    @property
    def is_of_a_run(self) -> bool:
        """Whether it has a run's folder on the node."""
        return self.runner in (Runner.PLAN_WORKER, Runner.CONSUMER)


_INBOX, _TABLE, _PLAN = Runner.INBOX, Runner.TABLE_WORKER, Runner.PLAN_WORKER
# fmt: off
PING       = Rule(name="ping",      runner=_INBOX)
SEARCH     = Rule(name="search",    runner=_INBOX)
CANCEL     = Rule(name="cancel",    runner=_INBOX)
SETTLE     = Rule(name="settle",    runner=_INBOX)
REMOVE     = Rule(name="remove",    runner=_INBOX)
SESSION    = Rule(name="session",   runner=_INBOX, with_dp=True)
SUBMIT     = Rule(name="submit",    runner=_INBOX, use="evaluate", approval=True, with_dp=True, under_budget=True)
PROPOSE    = Rule(name="propose",   runner=_INBOX, under_budget=True)
DELIVER    = Rule(name="deliver",   runner=_INBOX)  # Nothing runs until the owner uses the model.
STATISTIC  = Rule(name="statistic", runner=_TABLE, use="stats", sums=True)
BOOST      = Rule(name="boost",     runner=_TABLE, use="boost", sums=True)
OWN_STEP   = Rule(name="analysis",  runner=Runner.ANALYSIS_WORKER, use="train", approval=True, sums=True)
PREPROCESS = Rule(name="statistic", runner=_TABLE, use="train", approval=True, sums=True)
INSPECT    = Rule(name="inspect",   runner=_PLAN,  use="evaluate", approval=True, with_dp=True, under_budget=True)
EVALUATE   = Rule(name="evaluate",  runner=_PLAN,  use="evaluate", approval=True, sums=True, with_dp=True)
GRADIENTS  = Rule(name="gradients", runner=_PLAN,  use="train", approval=True, sums=True)
TRAIN      = Rule(name="train",     runner=_PLAN,  use="train", approval=True, sums=True, with_dp=True,
                  under_budget=True, journaled=True)
MASKING    = Rule(name="masking",   runner=Runner.CONSUMER, journaled=True)  # authorised as the round that it is of
OBJECTS    = Rule(name="objects",   runner=Runner.OBJECTS, use="pointers")
# fmt: on

_BY_COMMAND = {
    Ping: PING,
    Search: SEARCH,
    Cancel: CANCEL,
    Settle: SETTLE,
    Remove: REMOVE,
    OpenSession: SESSION,
    Submit: SUBMIT,
    Propose: PROPOSE,
    Deliver: DELIVER,
    Compute: STATISTIC,
    Gradients: GRADIENTS,
    Train: TRAIN,
    Masking: MASKING,
    Remote: OBJECTS,
}
# A step that comes with a plan is part of its run, and is approved with it. Any other than these measures its model.
_WITH_PLAN = {"moments": PREPROCESS, "categories": PREPROCESS, "inspect": INSPECT}
# These need no other use. Each also asks the gate whether it may run, so none can pass for a statistic.
_BOOSTING = ("tree-labels", "tree-outline", "tree-quantiles", "tree-histograms", "tree-loss")


def rule_of(request: Request) -> Rule:
    if isinstance(request.command, Compute) and request.setup:
        if request.setup.source:
            is_own = request.setup.framework == ANALYSIS
            return OWN_STEP if is_own else _WITH_PLAN.get(request.command.step, EVALUATE)
        if request.command.step in _BOOSTING:
            return BOOST
    return _BY_COMMAND[type(request.command)]


def described(request: Request) -> str:
    """For the audit log, such as "train", "statistic crosstab" or "masking confirm"."""
    name, command = rule_of(request).name, request.command
    if isinstance(command, Compute) and command.step != name:
        return f"{name} {command.step}"
    return f"{name} {command.verb}" if isinstance(command, Masking) else name
