"""Members without nodes or experiments behind them, for tests of the courier and below."""

import dataclasses
import queue

from fedmq.broker.admin import Authority
from fedmq.broker.endpoint import Address
from fedmq.shared.serde.messages import Role


def federation(folder, researchers=("ann",), nodes=("lyon", "nice")):
    authority = Authority.create(folder / "federation", [Address("localhost", 5671)])
    roles = dict.fromkeys(researchers, Role.RESEARCHER) | dict.fromkeys(nodes, Role.NODE)
    homes = {name: authority.add(folder / name, name, role) for name, role in roles.items()}
    for home in homes.values():
        home.membership().adopt(authority.signed_roster())
    return authority, homes


class Receiver:
    """An addressee that takes everything."""

    def __init__(self, folder):
        self.folder, self.delivered, self.reasons = folder, queue.Queue(), queue.Queue()

    def admit(self, mail):
        return {parcel.label: self.folder / parcel.fingerprint for parcel in mail.parcels}

    def deliver(self, mail, files):
        self.delivered.put((mail, {label: path.read_bytes() for label, path in files.items()}))

    def cannot_store(self, mail, error):
        raise error

    def dropped(self, reason):
        self.reasons.put(reason)

    def roster_changed(self):
        pass

    def next(self):
        return self.delivered.get(timeout=60)


class Meddler:
    """A link through which `meddle` turns each post into any number of others. It remembers what it was given."""

    def __init__(self, link, meddle=lambda post: [post]):
        self._link, self.meddle, self.posts = link, meddle, []

    def publish(self, post):
        self.posts.append(post)
        for other in self.meddle(post):
            self._link.publish(other)

    def try_publish(self, post):
        return False  # `meddle` may block.

    def __getattr__(self, name):
        return getattr(self._link, name)


def with_body(post, body):
    return dataclasses.replace(post, body=body)
