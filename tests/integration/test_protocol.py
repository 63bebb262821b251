"""Members of different protocols never answer each other's questions. They are told who must upgrade, and wait."""

import pytest

from fedmq import Experiment, RoundError, Sync
from fedmq.broker.link import MAIN, Lane, Mailbox, Post
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Content, Envelope, Frame, Phase, Ping, Pong, Reply, Request, Ticket
from fedmq.shared.versions import PROTOCOL
from support import until
from support.network import first_request
from support.plans import Logistic


class Member:
    """Seals and opens letters by hand, as a member of another release does."""

    def __init__(self, lab, name, mailbox):
        self._membership, self._link, self._mailbox = lab.homes[name].membership(), lab.broker.link(name), mailbox
        self.received, self.answer = [], lambda message: None
        self._link.listen(mailbox, self._receive)

    def send(self, to, mailbox, message):
        letter = self._membership.seal(codec.encode(Content(message)), [to], mailbox, self._mailbox.name, 1)
        self._link.publish(Post((to,), mailbox, Lane.COMMAND, codec.encode(Frame(codec.VERSION, letter))))

    def leave(self):
        self._link.leave(self._mailbox, False)

    def _receive(self, body):
        header, sender, plain = self._membership.open(codec.decode(Frame, body).body, self._mailbox.name)
        self.received.append(message := codec.decode(Content, plain).message)
        if answer := self.answer(message):
            self.send(sender.name, header.reply_to, answer)


@pytest.fixture
def lab(open_lab):
    return open_lab(approval=False, reminder_seconds=0.1)


def test_a_node_runs_no_request_of_another_protocol_and_says_who_must_upgrade(lab):
    request = first_request(Experiment(Logistic(), lab.cohort()))
    jobs = len(lab.events("lyon", "request"))
    for message, remedy in (
        (request, "You must upgrade fedmq"),
        (Envelope(request.ticket, PROTOCOL + 1, b"\xff a command that this node cannot decode"), "Its owner must"),
    ):
        researcher = Member(lab, "bob", Mailbox("client-other", 60))
        researcher.send("lyon", MAIN, message)
        [status] = until(lambda researcher=researcher: researcher.received)
        researcher.leave()
        assert (status.ticket, status.phase) == (request.ticket, Phase.BLOCKED)
        assert remedy in status.detail
    assert len(lab.events("lyon", "request")) == jobs


def test_a_ping_of_any_release_is_answered_with_the_protocol(lab):
    researcher = Member(lab, "bob", Mailbox("client-other", 60))
    researcher.send("lyon", MAIN, Request(Ticket("client-other", 0, "ping"), 1, Ping()))
    [reply] = until(lambda: researcher.received)
    assert reply.result.versions["protocol"] == str(PROTOCOL)


def test_a_run_waits_for_a_node_that_has_not_upgraded_and_then_goes_on(lab):
    experiment = Experiment(Logistic(), lab.cohort(), schedule=Sync(timeout=3))
    lab.stop("lyon")

    def only_pings(message):
        if not isinstance(message, Request):
            return None
        assert isinstance(message.command, Ping)
        return Reply(message.ticket, message.attempt, Pong({"fedmq": "0.1.0"}, 0, 0, False))

    old = Member(lab, "lyon", Mailbox())
    old.answer = only_pings
    with pytest.raises(RoundError, match="lyon .blocked. It speaks protocol 1.*Its owner must upgrade fedmq"):
        experiment.run(1)
    old.leave()
    lab.start("lyon")
    Experiment(Logistic(), lab.cohort(), experiment.directory).run(1)
    assert len(experiment.history) == 1
