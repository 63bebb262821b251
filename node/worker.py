"""A worker's life: take its settings, lock itself in, then answer jobs until the consumer hangs up.

Run as a program, this is the fork server, or a worker that starts fresh.
"""

import dataclasses
import os
import re
import resource
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from fedmq.node.governance.commands import Runner, rule_of
from fedmq.node.sandbox import channel, children, confinement, forking, libraries
from fedmq.node.training import failures
from fedmq.shared.serde.messages import (
    Finished,
    MakeColumn,
    ObjectCommand,
    Progress,
    Score,
    WorkerConfig,
    WorkerJob,
)

_OUTPUTS = ("result", "next_state")


def serve(consumer: socket.socket) -> NoReturn:
    confinement.die_with_parent()
    worker: Any = None
    with suppress(EOFError, ConnectionError):
        config, _ = channel.receive(consumer)
        assert isinstance(config, WorkerConfig)
        children.allow(consumer)
        _settle_in(config)
        while True:
            job, descriptors = channel.receive(consumer)
            assert isinstance(job, channel.Order)
            try:
                with ExitStack() as stack:
                    files = {
                        label: stack.enter_context(open(descriptor, "wb" if label in _OUTPUTS else "rb"))
                        for label, descriptor in zip(job.files, descriptors, strict=True)
                    }
                    worker = worker or _worker(config, job, files)
                    finished = worker.run(job, files, lambda *steps: channel.send(consumer, Progress(*steps)))
            except BaseException as error:  # A plan may call sys.exit().
                finished = Finished(failures.of(error))
            with suppress(Exception):
                sys.stdout.flush()
            channel.send(consumer, dataclasses.replace(finished, left_processes=children.are_left()))
    os._exit(0)


def preload(library: str) -> None:
    """Import in the fork server what the workers of this kind need."""
    # ruff: disable[F401]
    if library == "statistics":
        import fedmq.node.table_worker
    elif library == "analysis":
        import fedmq.node.analysis_worker
    elif library == "objects":
        import torch._dynamo  # which the meta device loads

        import fedmq.node.objects.object_worker
    elif library == "declearn":
        import fedmq.shared.optim.pipeline
    elif library == "sklearn":
        import fedmq.node.training.plan_worker
        import fedmq.node.training.sklearn_trainer
    else:
        import torch._dynamo  # which torch's optimizers load

        import fedmq.node.training.plan_worker
        import fedmq.node.training.torch_trainer
    # ruff: enable[F401]


def _worker(config: WorkerConfig, job: channel.Order, files: dict[str, BinaryIO]) -> object:
    # Only now, because NumPy starts threads as it loads, and a fresh worker must be confined before it has any.
    if isinstance(job, ObjectCommand):
        from fedmq.node.objects.object_worker import ObjectWorker

        return ObjectWorker(config)
    if isinstance(job, Score):
        from fedmq.node.model_worker import ModelWorker

        return ModelWorker(config)
    runner = rule_of(job.request).runner if isinstance(job, WorkerJob) else None
    if isinstance(job, MakeColumn) or runner is Runner.ANALYSIS_WORKER:
        from fedmq.node.analysis_worker import AnalysisWorker

        return AnalysisWorker(config, files)
    if not isinstance(job, WorkerJob) or runner is Runner.TABLE_WORKER:
        from fedmq.node.table_worker import TableWorker

        return TableWorker(config, files)
    from fedmq.node.training.plan_worker import PlanWorker

    return PlanWorker(config, job, files)


def _settle_in(config: WorkerConfig) -> None:
    os.chdir(config.scratch)
    tempfile.tempdir = config.scratch
    os.environ.update(HOME=config.scratch, TMPDIR=config.scratch, USER="fedmq")
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(config.threads)))
    sys.dont_write_bytecode = True
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: config.max_file}  # A core file would hold data.
    if config.max_memory and sys.platform == "linux":
        [imports] = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
        limits[resource.RLIMIT_DATA] = (int(imports) << 10) + config.max_memory
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
    if config.confine:
        readable = [Path(path) for path in (config.path, *(folder.path for folder in config.folders)) if path]
        confinement.confine(readable, Path(config.scratch), gpu=config.device != "cpu")


if __name__ == "__main__":
    role, connection = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    if role == "forking":
        libraries.readable()  # once, for all the workers
        forking.serve(connection, preload, serve)
    else:
        serve(connection)
