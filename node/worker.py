"""A worker's life: take its settings, lock itself in, then answer jobs until the consumer hangs up.

Run as a program, this is the fork server, or a worker that starts fresh.
"""

import errno
import os
import re
import resource
import socket
import sys
import tempfile
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any, BinaryIO, NoReturn

from fedmq.node.governance.commands import Runner, rule_of
from fedmq.node.sandbox import channel, confinement, forking
from fedmq.node.training import hints
from fedmq.shared.errors import FedmqError
from fedmq.shared.plans.loading import FILE_PREFIX
from fedmq.shared.serde.messages import (
    Count,
    Extract,
    Failure,
    Finished,
    ObjectCommand,
    Progress,
    WorkerConfig,
    WorkerJob,
)

_Job = WorkerJob | Count | Extract | ObjectCommand
_OUTPUTS = ("result", "next_state")


def serve(consumer: socket.socket) -> NoReturn:
    confinement.die_with_parent()
    worker: Any = None
    with suppress(EOFError, ConnectionError):
        config, _ = channel.receive(consumer)
        assert isinstance(config, WorkerConfig)
        _settle_in(config)
        while True:
            job, descriptors = channel.receive(consumer)
            assert isinstance(job, _Job)
            try:
                with ExitStack() as stack:
                    files = {
                        label: stack.enter_context(open(descriptor, "wb" if label in _OUTPUTS else "rb"))
                        for label, descriptor in zip(job.files, descriptors, strict=True)
                    }
                    worker = worker or _worker(config, job, files)
                    finished = worker.run(job, files, lambda *steps: channel.send(consumer, Progress(*steps)))
            except BaseException as error:  # A plan may call sys.exit().
                finished = Finished(_failure(error))
            with suppress(Exception):
                sys.stdout.flush()
            channel.send(consumer, finished)
    os._exit(0)


def preload(library: str) -> None:
    """Import in the fork server what the workers of this kind need."""
    # ruff: disable[F401]
    if library == "statistics":
        import fedmq.node.table_worker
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


def _worker(config: WorkerConfig, job: _Job, files: dict[str, BinaryIO]) -> object:
    # Only now, because NumPy starts threads as it loads, and a fresh worker must be confined before it has any.
    if isinstance(job, ObjectCommand):
        from fedmq.node.objects.object_worker import ObjectWorker

        return ObjectWorker(config)
    if not isinstance(job, WorkerJob) or rule_of(job.request).runner is Runner.TABLE_WORKER:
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


def _failure(error: BaseException) -> Failure:
    """An error's own words may quote patients' data, so only those that fedmq itself wrote are public."""
    frames = list(traceback.walk_tb(error.__traceback__))
    in_plan = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(FILE_PREFIX)]
    ours = _is_ours(frames[-1][0])
    if isinstance(error, FedmqError) and ours:
        return Failure.of(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and not in_plan:
        return Failure("OSError", os.strerror(error.errno))
    kind = MemoryError if "can't allocate memory" in str(error) else type(error)
    if in_plan:
        where = f"The plan raised {kind.__name__} at its line {in_plan[-1].lineno}, in {in_plan[-1].name}:"
        where += f"\n    {in_plan[-1].line}"
    else:
        own = [frame for frame, _ in frames if _is_ours(frame)]
        where = f"{kind.__name__} was raised outside the plan's own lines, in fedmq's {own[-1].f_code.co_name}."
    message = "\n".join([where, *hints.about(error, kind)])
    return Failure("PlanError", message, "".join(traceback.format_exception(error))[-20_000:])


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals is globals() or frame.f_globals.get("__name__", "").startswith("fedmq.")


if __name__ == "__main__":
    role, connection = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    if role == "forking":
        forking.serve(connection, preload, serve)
    else:
        serve(connection)
