"""The authority's roster, kept safe from a federation's folder that is restored from a backup.

Each roster is written to a witness file outside the folder, and then to the folder, which records where its witness
is. A folder that is behind its witness catches up. One whose witness is missing, as on a new machine, may be any
age, so it is refused until the administrator recovers it.
"""

import dataclasses
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Card, Roster, Signed
from fedmq.shared.trust import keys
from fedmq.shared.trust.membership import signed_roster, stored_roster

# A version counts recoveries in its high bits, so that it passes all that a lost folder may have issued.
_RECOVERY = 1 << 40


class Rosters:
    """Whoever changes the roster holds the folder's lock."""

    def __init__(self, folder: Path, key: Ed25519PrivateKey) -> None:
        self._key, self._public = key, key.public_key().public_bytes_raw()
        self._path = folder / "roster.bin"
        self._pointer = folder / "witness"
        self._recover = f"Run `fedmq federation recover {folder} FILE...`, with the roster.bin of some members' homes."

    def latest(self) -> tuple[Signed, Roster]:
        return stored_roster(self._path, self._public, self._recover)

    def publish(self, changed: Roster) -> None:
        """Sign and store a changed roster, under the next version."""
        # The clock can only raise a version. It helps where a whole machine went back in time, with its witness.
        recoveries, count = divmod(changed.version, _RECOVERY)
        version = recoveries * _RECOVERY + max(count + 1, int(time.time()))
        self._store(signed_roster(dataclasses.replace(changed, version=version), self._key))

    def catch_up(self) -> bool:
        """Take up what the witness knows and the folder does not. Returns whether there was any such thing."""
        if not (witness := self._witness()):
            return False
        advice = (
            "So this folder may be an old copy, which would let revoked members in again. "
            f"{self._recover} If you know that it is the latest, name no file."
        )
        witnessed = stored_roster(witness, self._public, advice)
        own = self._intact([self._path])
        if own == [witnessed]:
            return False
        signed, newest = max([witnessed, *own], key=lambda stored: stored[1].version)
        merged = _merged([witnessed[1], *(roster for _, roster in own)])
        if merged == newest and all(roster.version != witnessed[1].version for _, roster in own):
            self._store(signed)
        else:
            self.publish(merged)
        return True

    def keep_witness(self) -> None:
        """Give the folder a witness if it has none. One that an earlier copy of the folder left is taken up."""
        if not self._pointer.exists():
            witness = self._usual_witness()
            witness.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not witness.exists():
                files.write(witness, codec.encode(self.latest()[0]))
            files.write(self._pointer, f"{witness}\n")

    def recover(self, copies: Iterable[Path]) -> None:
        """Join all the rosters that can be found with these members' copies, and begin a new witness."""
        found = [stored_roster(path, self._public, "Take it from a member of this federation.") for path in copies]
        witness = self._usual_witness()
        found += self._intact([self._path, witness, self._witness()])
        merged = _merged([roster for _, roster in found or [self.latest()]])
        witness.parent.mkdir(0o700, parents=True, exist_ok=True)
        files.write(self._pointer, f"{witness}\n")
        self.publish(dataclasses.replace(merged, version=merged.version + _RECOVERY))

    def _store(self, signed: Signed) -> None:
        for path in filter(None, (self._witness(), self._path)):
            files.write(path, codec.encode(signed))

    def _witness(self) -> Path | None:
        return Path(self._pointer.read_text(errors="replace").removesuffix("\n")) if self._pointer.exists() else None

    def _usual_witness(self) -> Path:
        return platformdirs.user_state_path("fedmq").absolute() / "federations" / keys.fingerprint(self._public)

    def _intact(self, paths: Iterable[Path | None]) -> list[tuple[Signed, Roster]]:
        found = []
        for path in filter(None, paths):
            with suppress(ConfigError):
                found.append(stored_roster(path, self._public, ""))
        return found


def _merged(rosters: Sequence[Roster]) -> Roster:
    """The newest roster, with every admission and revocation of the others."""
    newest_first = sorted(rosters, key=lambda roster: roster.version, reverse=True)
    revoked = list(dict.fromkeys(card for roster in newest_first for card in roster.revoked))
    admitted = dict.fromkeys(card for roster in newest_first for card in roster.members if card not in revoked)
    members: list[Card] = []
    for card in admitted:
        # Copies of a folder that went their own ways can give one name, and so one login, to two sets of keys.
        rivals = [other for other in (*admitted, *revoked) if other != card and other.name == card.name]
        if any(other.generation >= card.generation for other in rivals):
            revoked.append(card)
        else:
            members.append(card)
    return dataclasses.replace(newest_first[0], members=tuple(members), revoked=tuple(revoked))
