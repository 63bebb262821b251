"""The process of one node in a simulation over RabbitMQ."""

import logging
import os
import sys

from fedmq.broker.amqp import AmqpLink
from fedmq.broker.delay import delayed
from fedmq.broker.endpoint import Endpoint
from fedmq.node import consumer
from fedmq.node.site import Site
from fedmq.shared.processes import ChildProcess
from fedmq.shared.trust.home import Home

_URL = "FEDMQ_SIMULATION_BROKER"  # As an argument, its password would show to every user of the machine.


def start(home: Home, url: str, latency: float = 0.0) -> ChildProcess:
    command = [sys.executable, "-P", "-m", __name__, str(home.path), str(latency)]
    return ChildProcess(command, env=os.environ | {_URL: url})


if __name__ == "__main__":
    site = Site.open(sys.argv[1])
    logging.basicConfig(level=logging.WARNING, format=f"[{site.home.name}] %(message)s")
    logging.getLogger("pika").setLevel(logging.CRITICAL)
    link = AmqpLink(Endpoint.from_url(os.environ[_URL]), site.home.name)
    consumer.serve_until_signalled(site, lambda: delayed(link, float(sys.argv[2])), simulated=True)
