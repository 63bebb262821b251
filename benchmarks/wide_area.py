"""Rounds through loopback proxies that give each member 100 Mbit/s each way, and 40 ms each way to the broker.

python benchmarks/wide_area.py
"""

import asyncio
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import rig

import fedmq
from fedmq import simulation
from fedmq.broker.amqp import AmqpLink
from fedmq.broker.endpoint import Endpoint, declare_routes
from fedmq.broker.server import private_broker
from fedmq.node import simulated
from fedmq.shared.processes import scratch_folder

RATE, DELAY = 100e6 / 8, 0.04
BUFFER = 2 * DELAY  # seconds of data that may wait for the line, as in a router


class Line:
    """One direction of one member's link, which all of its connections share."""

    def __init__(self):
        self._free = 0.0

    async def carry(self, reader, writer):
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                self._free = max(self._free, loop.time()) + len(data) / RATE
                loop.call_at(self._free + DELAY, writer.write, data)
                await asyncio.sleep(max(0, self._free - loop.time() - BUFFER))
        loop.call_at(max(self._free, loop.time()) + 2 * DELAY, writer.close)


def far_away(url, loop):
    """The URL of a new proxy to the broker."""
    port, up, down = urlsplit(url).port, Line(), Line()

    async def connect(reader, writer):
        broker = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(up.carry(reader, broker[1]), down.carry(broker[0], writer))

    server = asyncio.run_coroutine_threadsafe(asyncio.start_server(connect, "127.0.0.1", 0), loop).result()
    return url.replace(f":{port}/", f":{server.sockets[0].getsockname()[1]}/")


def round_seconds(cohort, size, rounds=4, **options):
    return statistics.median(rig.seconds(cohort, rig.Ballast(size=size), rounds, **options)[1:])


def main():
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    with private_broker() as url, scratch_folder() as folder, ExitStack() as stack:
        researcher, homes = simulation.enrol(folder, rig.tables(8), None)
        declare_routes(Endpoint.from_url(url), [home.name for home in (researcher, *homes)])
        for home in homes:
            stack.callback(simulated.start(home, far_away(url, loop)).stop)
        link = AmqpLink(Endpoint.from_url(far_away(url, loop)), researcher.name)
        cohort = stack.enter_context(fedmq.Federation(researcher, link)).search(nodes=[home.name for home in homes])
        size = rig.SIZES["M"]
        seconds = round_seconds(cohort[:1], size)
        print(f"M, one node: {seconds:.1f} s a round, {2 * 4 * size / RATE / seconds:.0%} of the link")
        size //= 4
        seconds = round_seconds(cohort, size)
        print(f"A quarter of M, eight nodes: {seconds:.1f} s, {9 * 4 * size / RATE / seconds:.0%} of our own link")
        print(f"  with int8: {round_seconds(cohort, size, compression='int8'):.1f} s")
        small = fedmq.TopK(0.01)
        print(f"  with {small}: {round_seconds(cohort, size, compression=small):.1f} s")
        for name, option in (("plain", None), (small, small)):
            runs = [
                fedmq.Experiment(rig.Ballast(size=size), cohort[n : n + 1], steps=1, compression=option)
                for n in range(8)
            ]
            for rounds in (1, 2):
                started = time.monotonic()
                list(ThreadPoolExecutor(8).map(lambda run, rounds=rounds: run.run(rounds, progress=False), runs))
            print(f"  {name}, if each node is sent its own copy: {time.monotonic() - started:.1f} s")


if __name__ == "__main__":
    main()
