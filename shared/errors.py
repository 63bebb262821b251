"""Every error that fedmq raises on purpose. Each says what happened and what to do next."""

from collections.abc import Callable

OnError = Callable[[Exception], None]  # If it returns, the row on which a plan failed counts for nothing.


NEW_DATA = (
    "For a model of the new data alone, start again in another directory. To go on with it from where the run stands, "
    "pass accept_new_data=True to `Experiment`, `resume` or `fork`."
)


class FedmqError(Exception):
    """The base of all of fedmq's errors. `node` names the node that raised it, if one did.

    `private` is more that could quote the data. It goes to a node's log, and not to the researcher.
    """

    def __init__(self, message: str, *, node: str | None = None, private: str = "") -> None:
        super().__init__(f"{node}: {message}" if node else message)
        self.node, self.private = node, private

    def advise(self, advice: str) -> None:
        """End the message with what only the caller knows of the remedy."""
        self.args = (f"{self} {advice}",)


class ConfigError(FedmqError, ValueError):
    """An argument, a home or a directory is not what it should be."""


class BrokerError(FedmqError):
    """The broker cannot be installed, started or reached, or it refuses us."""


class ProtocolError(FedmqError):
    """Bytes are malformed, forged or over a limit, or a value cannot be put on the wire."""


class PlanError(FedmqError):
    """A plan cannot be captured, or it failed while running."""


class DataError(FedmqError):
    """A dataset cannot be read, or lacks what the plan asks of it."""


class SeparationError(DataError):
    """A term predicts the outcome perfectly in some rows, so its coefficient has no finite estimate."""


class CollinearityError(DataError):
    """Some terms of a model are combinations of the others, so their coefficients cannot be told apart."""


class ConvergenceError(DataError):
    """The search for a model's estimates did not settle."""


class OptimizerError(FedmqError):
    """An optimizer does not fit its model, its side or its input."""


class PolicyError(FedmqError):
    """A node's owner does not allow the request."""


BY_SITE = (
    "This node releases results only into a secure sum (require_secure), and `node()` or an expression by node could "
    "put its own sums into the total. For site effects use `mixed`. An owner recodes a column with --derive."
)
NOT_WITH_DP = (
    "`dp` takes no `where` or `derive`: it needs a public number of rows, and no failure may depend on a patient. "
    "Compute columns in the plan's `data`."
)


class ExtremeWeightsError(PolicyError):
    """A step would give a few patients nearly all of the weight. A model's search then takes a shorter step."""


class GetNotPermittedError(PolicyError):
    """An object may not leave its node, or not for this member."""


class BudgetExceededError(PolicyError):
    """A request would spend more of a dataset's privacy budget than is left."""


class ObjectNotFoundError(FedmqError):
    """A node has no object with that id."""


NO_OBJECT = "There is no object {}. It was deleted, its lease ran out, or the node has restarted since."


class OperationError(FedmqError):
    """An operation on remote objects cannot be done: its operands do not fit, or lie on different nodes."""


class RemoteObjectFoundError(FedmqError):
    """Code that needs a value here was given a `pointer` to one elsewhere."""

    def __init__(self, message: str, pointer: object = None) -> None:
        super().__init__(message)
        self.pointer = pointer


class RoundError(FedmqError):
    """A round cannot be completed."""


class SessionLostError(RoundError):
    """A node no longer has a session of secure steps. The researcher opens another, so users seldom see this."""


def require(condition: object, problem: str) -> None:
    """For what arrives as bytes."""
    if not condition:
        raise ProtocolError(problem)


def named(kind: str) -> type[FedmqError]:
    """The class of an error that a node reported by name."""
    found = globals().get(kind)
    known = isinstance(found, type) and issubclass(found, FedmqError) and found is not RemoteObjectFoundError
    return found if known else RoundError  # type: ignore[return-value]
