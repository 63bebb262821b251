"""A place between a run and its nodes, from which to silence nodes or to ask what an honest client never would."""

import dataclasses
from functools import partial

from fedmq import RoundError
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.training.calls import Attempt
from fedmq.shared.serde import bundle

STAGES = ["train", *(f"train-{verb}-{part}" for part in (0, 1) for verb in ("mask", "confirm", "unmask"))]


def first_request(experiment):
    """What the experiment would ask in round 1."""
    experiment.model()
    return experiment._calls.training(Attempt(), 1, experiment._run.datasets, None).request


def evaluation_context(experiment):
    """What goes with the steps that measure its latest model."""
    return experiment._calls._with_model(Attempt(), experiment._run.done, {})


def _held(file):
    return bundle.parse(file) if isinstance(file, bytes) else bundle.load(file)


class Network:
    """Stands between a run and its nodes. `silent` maps a node to the first step that it no longer hears."""

    def __init__(self, experiment, silent=()):
        self.silent, self.asked, self.trees = dict(silent), {}, {}
        calls, self.forward = experiment._calls, partial(experiment._calls._ask, watcher=lambda *_: None)
        calls._ask = self

    def __call__(self, call, wait, watcher):
        step = call.request.ticket.step
        self.asked[step] = call
        gone = [node for node, since in self.silent.items() if STAGES.index(step) >= STAGES.index(since)]
        heard = [node for node in call.nodes if node not in gone]
        if len(heard) < (wait.quorum or len(call.nodes)):
            raise RoundError("too few have answered")
        answers = self.forward(dataclasses.replace(call, nodes=heard), WaitPolicy())
        self.trees[step] = {node: _held(answer.file) for node, answer in answers.items()}
        return answers

    def again(self, step, node, ticket=None, **changes):
        call = self.asked[step]
        request = dataclasses.replace(call.request, command=dataclasses.replace(call.request.command, **changes))
        request = dataclasses.replace(request, ticket=dataclasses.replace(request.ticket, step=ticket or step))
        return self.forward(dataclasses.replace(call, request=request, nodes=[node]), WaitPolicy())[node].tree()
