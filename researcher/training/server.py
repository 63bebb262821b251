"""A run's server optimizer. Each use works on a copy of the researcher's object, with its state from a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedmq.researcher.training.run import Run
from fedmq.researcher.training.secure_rounds import Total
from fedmq.shared import weights
from fedmq.shared.algorithms.evaluation import OVERALL
from fedmq.shared.errors import RoundError
from fedmq.shared.optim.aux_variables import MODULES
from fedmq.shared.optim.exchange import Exchange, Trees, filled, require_sound
from fedmq.shared.optim.pipeline import Optimizer, copied, state_by_name
from fedmq.shared.optim.plugin_values import as_arrays
from fedmq.shared.serde import bundle, checksums
from fedmq.shared.weights import Weights


class Server:
    """It is the `AuxServer` of its own modules. As in declearn, those give their variables, take the sum, and step."""

    def __init__(self, run: Run, given: Optimizer) -> None:
        self._run, self._given = run, given
        self._informed: Optimizer | None = None  # the copy that has this round's aux variables

    def outgoing(self) -> Trees:
        """Collecting may change a module, so it happens once in a round, and the state after it is stored."""
        if not checksums.is_whole(self._collected):
            optimizer = self._after_last_round()
            bundle.save(self._collected, (Exchange(optimizer.modules).collect(), optimizer.save_state()))
        return bundle.load(self._collected)[0]

    def check(self, node: str, sent: Any) -> None:
        require_sound(sent, node)

    def accept(self, round: int, sent: Mapping[str, Any]) -> None:
        self._exchange().process(list(sent.values()))
        bundle.save(self._run.directory.file(round, "replied"), dict(sent))

    def accept_total(self, round: int, total: Total) -> None:
        trees: Sequence[Any] = [total.trees[node][MODULES] for node in total.rows]
        if any(tree["outline"] != trees[0]["outline"] for tree in trees):
            raise RoundError("The nodes' aux variables differ in their fields or types, so they have no secure sum.")
        self._exchange().process_total(trees[0]["outline"], total.added(MODULES), [tree["clear"] for tree in trees])
        summed = {name: filled(fields, total.added(MODULES)) for name, (_, fields) in trees[0]["outline"].items()}
        bundle.save(self._run.directory.file(round, "replied"), {OVERALL: summed})

    def replied(self) -> Mapping[str, Mapping[str, object]]:
        path = self._run.directory.file(self._run.done, "replied")
        return as_arrays(bundle.load(path)) if path.exists() else {}

    def kept(self) -> dict[str, object]:
        """The state of each plug-in that has any, by its name."""
        return state_by_name(self._after_last_round())

    def files(self, round: int) -> set[Path]:
        return {self._run.directory.file(round, "replied")}

    def step(self, current: Weights, gradients: Weights) -> Weights:
        """The new trainable weights. Statistics and counters are the plain aggregate."""
        optimizer, self._informed = self._informed, None
        if optimizer is None:
            optimizer = self._after_last_round()
            optimizer.start_round()
        wide = {name: current[name].astype(gradient.dtype, copy=False) for name, gradient in gradients.items()}
        with np.errstate(all="ignore"):
            updates = optimizer.step(gradients, wide)
            new = {
                name: np.asarray(wide[name] + update).astype(current[name].dtype) for name, update in updates.items()
            }
        if name := weights.poisoned(new, current):
            raise RoundError(f"The server optimizer made {name} NaN or infinite. Lower its rate.")
        bundle.save(self._run.directory.file(self._run.done + 1, "server"), optimizer.save_state())
        return new

    @property
    def _collected(self) -> Path:
        return self._run.directory.file(self._run.done + 1, "collected")

    def _after_last_round(self) -> Optimizer:
        optimizer = copied(self._given)
        if self._run.done:
            optimizer.set_state(bundle.load(self._run.directory.file(self._run.done, "server")))
        return optimizer

    def _exchange(self) -> Exchange:
        self.outgoing()  # With `Buffered`, a round may have asked nobody anew.
        self._informed = copied(self._given)
        self._informed.set_state(bundle.load(self._collected)[1])
        self._informed.start_round()
        return Exchange(self._informed.modules)
