"""A real federation, made with the commands that people use: a TLS broker, and a process for each node."""

import json

from fedmq.broker.server import free_ports
from fedmq.shared.trust.home import Home
from support import hospitals
from support.commands import Service, cli, cli_json, offer, set_rules


class World:
    """Members are told `ports`. The broker listens on the first, or on `listen` if a proxy stands between."""

    def __init__(self, folder, stack, ports=None, listen=None, nodes=("lyon", "nice"), **rules):
        self.folder, self.fed, self.stack = folder, folder / "the federation", stack
        self._names, self._rules, ports = nodes, rules, ports or free_ports(1)
        cli("federation", "init", self.fed, "--broker", ",".join(f"localhost:{port}" for port in ports))
        options = ["--listen", f"127.0.0.1:{listen}"] if listen else []
        self.broker = Service.fedmq(folder / "broker.log", "listening", "broker", "start", self.fed, *options)
        self.add("researcher", "ann")  # before the broker has ever run

    def start(self):
        self.stack.enter_context(self.broker)
        self.nodes = {name: self.stack.enter_context(self.node(name)) for name in self._names}
        return self

    def add(self, role, name, home=None):
        cli("federation", "add", self.fed, f"--{role}", name, "--home", self.folder / (home or name))
        return Home.open(self.folder / (home or name))

    def node(self, name):
        home = self.add("node", name).path
        hospitals()[name].assign(secret_column=1).to_csv(self.folder / f"{name}.csv", index=False)
        offer(home, self.folder / f"{name}.csv", "heart", allow="train,stats,boost,pointers")
        set_rules(home, **self._rules)
        return Service.fedmq(self.folder / f"{name}.log", "Connected", "node", "start", "--home", home)

    def owner(self, node, *arguments):
        return cli("node", *arguments, "--home", self.folder / node)

    def listing(self, node, *arguments):
        return json.loads(self.owner(node, *arguments, "--json"))

    def events(self, node, event):
        return [entry for entry in self.listing(node, "audit", "show") if entry["event"] == event]

    def approve(self, cohort, plan):
        for node, submission in cohort.submit(plan).items():
            if submission.status == "pending":
                self.owner(node, "plan", "approve", self.listing(node, "plan", "list")[-1]["hash"])

    def dropped(self, node):
        return [entry["reason"] for entry in self.events(node, "dropped")]

    def doctor(self, name):
        return {finding["check"]: finding for finding in cli_json("doctor", "--home", self.folder / name)}
