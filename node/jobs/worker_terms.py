"""Which worker a job needs: what it may read, what it imports, and the limits that it runs under."""

import ast
import dataclasses
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fedmq.node.governance.authorize import Clearance
from fedmq.node.governance.commands import Runner, rule_of
from fedmq.node.sandbox.pool import WorkerTerms
from fedmq.node.state.catalog import files_of
from fedmq.node.state.journal import Job
from fedmq.node.state.policy import PolicyFile
from fedmq.node.state.runs import Runs
from fedmq.shared import syntax
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.messages import Extract, Folder, WorkerConfig, plan_hash


def threads(policy_file: PolicyFile, simulated: bool) -> int:
    with suppress(ConfigError):
        policy = policy_file.read()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return policy.threads or (1 if simulated else max(1, cores // policy.concurrent_jobs))
    return 1


def of_table(job: Job, clearance: Clearance, *, node: str) -> WorkerTerms:
    policy = clearance.policy
    config = WorkerConfig(
        node=node,
        scratch="",
        path=None,
        device="cpu",
        threads=1,  # so that a sum has the same bits on any machine
        confine=clearance.confine,
        max_memory=(policy.max_memory_mib or 0) << 20,
        max_file=4 * policy.max_payload_mib << 20,  # An optimizer's state is a few times its model.
    )
    return WorkerTerms((job.researcher, ""), "statistics", ("statistics",), clearance.dataset.snapshot, config)


def terms(job: Job, clearance: Clearance, *, node: str, snapshot: Path, runs: Runs) -> WorkerTerms:
    policy, dataset, setup = clearance.policy, clearance.dataset, job.setup
    table = of_table(job, clearance, node=node)
    if rule_of(job.request).runner is Runner.TABLE_WORKER:
        return table
    if rule_of(job.request).runner is Runner.ANALYSIS_WORKER:
        extract = _extract(job, clearance)
        checked = extract and dataclasses.replace(extract, thresholds=policy.thresholds)
        return of_analysis(table, setup.source, checked, dataset.folders(snapshot))
    config = dataclasses.replace(
        table.config,
        path=_own_path(job, clearance, snapshot),
        device=policy.device,
        threads=runs.threads(*job.run),
        folders=dataset.folders(snapshot),
    )
    uses_declearn = not {"declearn", "fedmq.optim"}.isdisjoint(imported(setup.source) or ())
    libraries = (setup.framework, "declearn") if uses_declearn else (setup.framework,)
    return WorkerTerms(job.run, setup.plan_hash, libraries, dataset.snapshot, config, _extract(job, clearance))


def of_analysis(
    table: WorkerTerms, source: str, extract: Extract | None, folders: tuple[Folder, ...] = ()
) -> WorkerTerms:
    """Like a table's worker, it belongs to no run and has one thread."""
    config = dataclasses.replace(table.config, folders=folders)
    return WorkerTerms(table.run, plan_hash(source), ("analysis",), table.snapshot, config, extract)


@lru_cache(32)
def imported(source: str) -> frozenset[str] | None:
    """The packages that a plan's text imports, and fedmq.optim if it uses that. None if it cannot be parsed."""
    try:
        tree = syntax.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    names: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                names.update(alias.name for alias in aliases)
            case ast.ImportFrom(str(module), aliases):
                names.update([module, *(f"{module}.{alias.name}" for alias in aliases)])
            case ast.Attribute(ast.Name("fedmq"), "optim"):
                names.add("fedmq.optim")
    return frozenset({name.partition(".")[0] for name in names} | (names & {"fedmq.optim"}))


def _extract(job: Job, clearance: Clearance) -> Extract | None:
    """None if the plan may have the table as it is."""
    preparation, dataset = job.assignment.preparation, clearance.dataset
    is_narrower = preparation.study and not {*dataset.columns} <= {*preparation.study.columns, dataset.identifier}
    return Extract(preparation, clearance.any_expression) if is_narrower or preparation.stages else None


def _own_path(job: Job, clearance: Clearance, snapshot: Path) -> str | None:
    """What `source.path` is. A plan may have a file only if it may have everything in it, and all at once."""
    dataset = clearance.dataset
    if job.setup.holdout or job.setup.private or _extract(job, clearance):
        return None
    if dataset.has_files:
        return str(files_of(snapshot))
    return dataset.origin.path if dataset.origin and dataset.is_whole_file else None
