"""A federation of real nodes, with approval and confinement as a hospital has them, over the in-memory link."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from fedmq.broker.admin import Authority
from fedmq.broker.memory import MemoryBroker
from fedmq.node import consumer
from fedmq.node.site import Site
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.federation import Federation
from fedmq.shared.serde.messages import Assignment, Setup, Submit
from fedmq.shared.trust.home import Home
from support import hospitals, until
from support.commands import cli, cli_json, offer, set_rules
from support.post import Meddler, federation


class Lab:
    def __init__(self, folder, forks, nodes=("lyon",), researchers=("ann", "bob"), reminder_seconds=0.5, **rules):
        self.folder, self._forks, self._reminder_seconds = folder, forks, reminder_seconds
        if stored := (folder / "federation").exists():
            self.authority = Authority(folder / "federation")
            self.homes = {name: Home.open(folder / name) for name in (*researchers, *nodes)}
        else:
            self.authority, self.homes = federation(folder, researchers, nodes)
        self.broker, self.links, self._serving, self._stack = MemoryBroker(), {}, {}, ExitStack()
        self.meddle = lambda sender, post: [post]
        self.background = self._stack.enter_context(ThreadPoolExecutor(8)).submit
        for name in self.homes:
            self.broker.admit(name)
        for name in nodes:
            if not stored:
                hospitals()[name].to_csv(folder / f"{name}.csv", index=False)
                offer(self.homes[name].path, folder / f"{name}.csv", "data", allow="train,stats")
            self.set_rules(name, **rules)
            self.start(name)

    def link(self, name):
        self.links[name] = Meddler(self.broker.link(name), lambda post: self.meddle(name, post))
        return self.links[name]

    def start(self, name):
        stack = self._serving[name] = ExitStack()
        site = stack.enter_context(closing(Site(self.homes[name])))
        stack.enter_context(consumer.serving(site, lambda: self.link(name), self._forks))

    def stop(self, name):
        self._serving.pop(name).close()

    def wipe_broker(self):
        for queue in list(self.broker._queues.values()):
            with queue.changed:
                queue.messages.clear()

    def federation(self, name="ann"):
        return Federation(self.homes[name], self.link(name), self._reminder_seconds)

    def connect(self, name="ann"):
        return self._stack.enter_context(self.federation(name))

    def cohort(self, name="ann"):
        return self.connect(name).search("data")

    def submit_text(self, source, researcher="ann"):
        """A plan that is written by hand, as a researcher who has changed their fedmq can send it."""
        client, setup = self.connect(researcher).search("data").client, Setup(source, "torch", {})
        client.ask(Submit(), ["lyon"], WaitPolicy(0, 30), setup, {"lyon": Assignment("data")})
        return setup.plan_hash

    def owner(self, node, *arguments):
        return cli("node", *arguments, "--home", self.homes[node].path)

    def listing(self, node, *arguments):
        return cli_json("node", *arguments, "--home", self.homes[node].path)

    def set_rules(self, node, **rules):
        set_rules(self.homes[node].path, **rules)

    def pending(self, node="lyon"):
        return until(lambda: [plan for plan in self.listing(node, "plan", "list") if plan["status"] == "pending"])[0][
            "hash"
        ]

    def events(self, node, event):
        return [entry for entry in self.listing(node, "audit", "show") if entry["event"] == event]

    def close(self):
        self._stack.close()
        for name in list(self._serving):
            self.stop(name)
