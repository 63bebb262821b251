"""A place between a run and its nodes, from which to silence nodes or to ask what an honest client never would."""

import dataclasses

from fedmq import RoundError
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.display.progress import Notices
from fedmq.shared.serde import bundle

STAGES = ["train", *(f"train-{verb}-{part}" for part in (0, 1) for verb in ("mask", "confirm", "unmask"))]


def first_request(experiment):
    """What the experiment would ask in round 1."""
    experiment.model()
    experiment._requests.begin(Notices(), new_attempt=True)
    return experiment._requests.training(1, experiment._run.entries, None).request


class Network:
    """Stands between a run and its nodes. `silent` maps a node to the first step that it no longer hears."""

    def __init__(self, experiment, silent=()):
        self.silent, self.asked, self.trees = dict(silent), {}, {}
        requests, self.forward = experiment._requests, experiment._requests._ask
        requests._ask = self

    def __call__(self, question, wait):
        step = question.request.ticket.step
        self.asked[step] = question
        gone = [node for node, since in self.silent.items() if STAGES.index(step) >= STAGES.index(since)]
        heard = [node for node in question.nodes if node not in gone]
        if len(heard) < (wait.quorum or len(question.nodes)):
            raise RoundError("too few have answered")
        answers = self.forward(dataclasses.replace(question, nodes=heard), WaitPolicy())
        self.trees[step] = {node: bundle.load(answer.file) for node, answer in answers.items()}
        return answers

    def again(self, step, node, ticket=None, **changes):
        question = self.asked[step]
        request = dataclasses.replace(
            question.request, command=dataclasses.replace(question.request.command, **changes)
        )
        request = dataclasses.replace(request, ticket=dataclasses.replace(request.ticket, step=ticket or step))
        return self.forward(dataclasses.replace(question, request=request, nodes=[node]), WaitPolicy())[node].tree()
