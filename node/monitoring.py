"""What a running node tells those who operate it: its log, Prometheus metrics, and a health endpoint."""

import json
import logging
import socket
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING

from fedmq.broker.endpoint import Address
from fedmq.node import health
from fedmq.node.governance import waiting
from fedmq.node.jobs import oversight
from fedmq.node.site import Site
from fedmq.shared.errors import ConfigError

if TYPE_CHECKING:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric


class _JsonLines(logging.Formatter):
    def __init__(self, node: str) -> None:
        super().__init__()
        self._node = node

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "node": self._node, "message": record.getMessage()}
        return json.dumps(line | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


def start_logging(node: str, as_json: bool) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("pika").setLevel(logging.CRITICAL)  # The link says the same in words that help.
    logging.captureWarnings(True)
    if as_json:
        logging.getLogger().handlers[0].setFormatter(_JsonLines(node))


class _Collector:
    def __init__(self, site: Site) -> None:
        self._site = site

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        site, status = self._site, self._site.status()
        states = Counter(job["status"] for job in oversight.listing(site, status))
        decisions = Counter(one.kind for one in waiting.waiting(site))
        balances = {one.name: balance for one in site.catalog.all() if (balance := site.ledger.balance(one))}
        gauges: list[tuple[str, str, str, Mapping[str, float]]] = [
            (
                "connected",
                "Whether messages flow to and from the broker.",
                "",
                {"": bool(status and not status["trouble"])},
            ),
            ("paused", "Whether the owner has paused the node.", "", {"": site.paused}),
            ("jobs", "Jobs without a reply.", "state", {state: states[state] for state in ("running", "waiting")}),
            (
                "decisions",
                "Waiting for the owner.",
                "kind",
                {kind: decisions[kind] for kind in waiting.KINDS},
            ),
            ("epsilon_spent", "Of a dataset's budget.", "dataset", {name: one.spent for name, one in balances.items()}),
            ("epsilon_budget", "A dataset's budget.", "dataset", {name: one.epsilon for name, one in balances.items()}),
        ]
        for name, meaning, label, values in gauges:
            yield _filled(GaugeMetricFamily(f"fedmq_{name}", meaning, labels=[label] * bool(label)), values)
        traffic = status["bytes"] if status else {}
        yield _filled(CounterMetricFamily("fedmq_bytes", "To and from the broker.", labels=["direction"]), traffic)
        yield _filled(CounterMetricFamily("fedmq_events", "In the audit log.", labels=["event"]), site.audit.recorded)


def _filled(family: "GaugeMetricFamily | CounterMetricFamily", values: Mapping[str, float]) -> "Metric":
    for label, value in dict(values).items():
        family.add_metric([label] * bool(label), float(value))
    return family


@contextmanager
def endpoint(site: Site, address: Address) -> Iterator[None]:
    """Serve /metrics and /health. Neither needs a login, and neither holds anything of the data."""
    import prometheus_client as prometheus

    registry = prometheus.CollectorRegistry()
    registry.register(_Collector(site))
    prometheus.ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            code, body = 404, b"There is /metrics and /health.\n"
            if (path := self.path.partition("?")[0]) == "/metrics":
                code, body = 200, prometheus.generate_latest(registry)
            elif path == "/health":
                trouble = health.problem(site, site.status())
                code, body = 503 if trouble else 200, f"{trouble or 'ok'}\n".encode()
            self.send_response(code)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET

    try:
        server = Server((address.host, address.port), Handler)
    except OSError as error:
        raise ConfigError(f"Cannot serve metrics on {address}: {error.strerror}.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[1.0], name="fedmq-metrics", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
