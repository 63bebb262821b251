"""A secure round as a run asks for it: among the nodes that are still members, and anew if it cannot be finished.

A node answers a round for one cohort only, and that stays so. A round that has lost its cohort is therefore asked
again under a new name for the run, as the first round of a fork would be. The nodes allow nothing for this that they
did not allow any researcher before, and hold the new sum to all their rules. The researcher keeps nothing of the first
try, which is given up only while its total is still masked, so there are never two sums of one round to subtract.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedmq.researcher.client.channel import NO_MEMBER
from fedmq.researcher.training import spending
from fedmq.researcher.training.aux import Aux
from fedmq.researcher.training.calls import Attempt, RunCalls
from fedmq.researcher.training.options import threshold_of
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.secure_rounds import UNMASKED, SecureRound, TooFewNodes, Total
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.errors import FedmqError, PolicyError, ProtocolError, RoundError, SessionLostError
from fedmq.shared.serde import bundle, checksums
from fedmq.shared.serde.messages import Secrecy

_TRIES = 3


class SecureTraining:
    """Of the run's next round."""

    def __init__(self, run: Run, calls: RunCalls, attempt: Attempt, aux: Aux) -> None:
        self._run, self._calls, self._attempt, self._aux = run, calls, attempt, aux
        self._round, self._membership = run.done + 1, calls.membership

    def total(self, datasets: Sequence[NodeDataset]) -> Total:
        self._mend()
        for tries_left in reversed(range(_TRIES)):
            members = self._members(datasets)
            try:
                total = self._tried(members)
            except FedmqError as error:
                if not tries_left or not self._cannot_be_finished(error, datasets):
                    raise
                self._members(datasets)  # Without a quorum, it is the researcher who says to go on.
                self._restart()
            else:
                gone = {one.node: NO_MEMBER for one in datasets if one not in members}
                missed = {one.node: "not part of this sum" for one in datasets if one.node not in total.rows}
                return replace(total, reasons=missed | dict(total.reasons) | gone)
        raise AssertionError

    def _tried(self, datasets: Sequence[NodeDataset]) -> Total:
        call = self._calls.training(self._attempt, self._round, datasets, self._aux.outgoing(self._round))
        if self._has_lost_a_member() and not self._record(UNMASKED).exists():
            raise TooFewNodes("A node of this secure sum is no longer a member. Run it again.")
        assert call.request.secrecy
        # A round keeps the cohort that it was first asked with, whoever has joined or left since.
        begun = self._begun_with() or self._begin(call.request.secrecy)
        request = replace(call.request, secrecy=replace(begun, threshold=self._threshold(begun)))
        call = replace(call, request=request, nodes=[node for node in call.nodes if node in begun.cohort])
        ask, settings = self._calls.asker(self._attempt), self._run.settings
        return SecureRound(ask, self._membership, settings.wait, self._record).run(call, bool(settings.compression))

    def _members(self, datasets: Sequence[NodeDataset]) -> list[NodeDataset]:
        """A quorum lets the round go on without those that were revoked."""
        members = [one for one in datasets if self._membership.member(one.node)]
        if len(members) < min(self._run.settings.wait.quorum or len(datasets), len(datasets)):
            raise RoundError(NO_MEMBER, node=next(one.node for one in datasets if one not in members))
        return members

    def _cannot_be_finished(self, error: FedmqError, datasets: Sequence[NodeDataset]) -> bool:
        """A node that is only late or failing is no reason: the round can be finished once it is back."""
        if self._record(UNMASKED).exists() or self._run.directory.is_cancelled(self._attempt.number):
            return False
        if isinstance(error, SessionLostError) or self._has_lost_a_member():
            return True
        members = {one.node for one in datasets if self._membership.member(one.node)}
        begun = self._begun_with()
        if begun and set(begun.cohort) != members:
            return isinstance(error, TooFewNodes | PolicyError | ProtocolError)
        # Another threshold is tried under the same name first. Only a node that took the first one refuses that.
        return begun is not None and begun.threshold != self._threshold(begun) and isinstance(error, ProtocolError)

    def _has_lost_a_member(self) -> bool:
        """Nodes take no further part in a sum whose cohort has someone who was revoked."""
        return (begun := self._begun_with()) is not None and not all(map(self._membership.member, begun.cohort))

    def _threshold(self, begun: Secrecy) -> int:
        """The one that the run now asks for."""
        settings = self._run.settings
        assert settings.secure
        return threshold_of(settings.secure, len(begun.cohort), settings.has_quorum)

    def _mend(self) -> None:
        """Where all nodes are needed, no record but the cohort's holds a choice, and the nodes repeat the others."""
        damaged = [path for path in self._stages() if not checksums.is_whole(path)]
        begun = self._begun_with() if damaged and self._record("cohort") not in damaged else None
        if begun and self._threshold(begun) == len(begun.cohort):
            for path in damaged:
                path.unlink()
        elif damaged:
            self._restart()

    def _begun_with(self) -> Secrecy | None:
        if not self._record("cohort").exists():
            return None
        terms, secrecy = bundle.load(self._record("cohort"))
        return Secrecy(**secrecy) if terms == self._terms else None

    def _begin(self, secrecy: Secrecy) -> Secrecy:
        self._forget()
        bundle.save(self._record("cohort"), (self._terms, vars(secrecy)))
        return secrecy

    def _restart(self) -> None:
        run = self._run
        spending.require_rounds_left(run.settings.dp, run.manifest, run.done, more=2)
        self._calls.restart()
        self._forget()

    def _forget(self) -> None:
        for path in self._stages():
            path.unlink()

    @property
    def _terms(self) -> str:
        """A simulation that is run again has new nodes, which know nothing of what the earlier ones offered."""
        return f"{self._membership.roster.federation} {self._run.name}"

    def _record(self, stage: str) -> Path:
        return self._run.directory.secure_record(self._round, stage)

    def _stages(self) -> list[Path]:
        return self._run.directory.secure_records(self._round)
