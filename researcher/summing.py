"""One question to several nodes, answered by each of them or by their secure total."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.inbox import Question
from fedmq.researcher.training.options import Secure
from fedmq.researcher.training.secure_rounds import Ask, SecureSum
from fedmq.shared.serde.messages import Secrecy
from fedmq.shared.trust.membership import Membership


def secrecy(secure: Secure | None, nodes: Sequence[str], weighted: bool = False) -> Secrecy | None:
    return Secrecy(tuple(sorted(nodes)), secure._among(len(nodes)), weighted) if secure else None


def sums_of(ask: Ask, membership: Membership, question: Question, wait: WaitPolicy) -> Mapping[str, Any]:
    """A statistic's sums by node. A secure total stands under the empty name."""
    if not question.request.secrecy:
        return {node: answer.tree() for node, answer in ask(question, wait).items()}
    sums = SecureSum(ask, membership, wait).run(question).sums
    return {"": {name: part if isinstance(part, Counter) else part.astype(np.float64) for name, part in sums.items()}}
