"""A kind that records what is done with it."""

from typing import Any

from fedmq.researcher.remote.kind import Operation, TensorKind, Tensorlike


class Logged(TensorKind):
    """Wraps a tensor or another kind, and records the name of each operation in `log`. Results share that list.

    >>> x = fedmq.Logged(torch.ones(2))
    >>> (x * 2).sum().get(), x.log
    (tensor(4.), ['mul', 'sum'])
    """

    def __init__(self, child: Tensorlike) -> None:
        super().__init__(child)
        self.log: list[str] = []

    def dispatch(self, operation: Operation) -> Any:
        """Add the operation's name to the log of each operand, once for each log, and then run it on the children."""
        distinct_logs = {id(operand.log): operand.log for operand in operation.operands(Logged)}
        for log in distinct_logs.values():
            log.append(operation.name)
        return super().dispatch(operation)
