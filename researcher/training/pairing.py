"""Which aux variables a run exchanges. Each module that sends some needs its counterpart on the other side."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedmq.researcher.training.aux import Aux, AuxServer
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.scaffold import Scaffold
from fedmq.shared.errors import OptimizerError, PlanError
from fedmq.shared.optim.aux_variables import MODULES, NOT_WITH_LOCAL, SCAFFOLD, may_use_declearn, scaffold_modules
from fedmq.shared.optim.wrappers import is_pipeline
from fedmq.shared.plans.plan import overrides, own_loop, set_context
from fedmq.shared.text import listed

if TYPE_CHECKING:
    from fedmq.researcher.training.server import Server
    from fedmq.shared.optim.plugins import Module


def paired(run: Run) -> "tuple[Aux, Server | None]":
    """The run's aux variables, and its server optimizer if it has one."""
    given, server = run.settings.server_optimizer, None
    if given:
        from fedmq.researcher.training.server import Server  # It needs declearn.

        server = Server(run, given)
    names, servers = exchanged(run), dict[str, AuxServer]()
    if SCAFFOLD in names:
        servers[SCAFFOLD] = Scaffold(run)
    if MODULES in names and server:
        servers[MODULES] = server
    return Aux(run.directory, servers), server


def exchanged(run: Run) -> set[str]:
    """The names under which aux variables travel."""
    given = run.settings.server_optimizer
    on_nodes, on_server = _plans_modules(run), given.modules if given else []
    names = {SCAFFOLD} if _uses_scaffold(run, on_nodes, on_server) else set()
    return names | {MODULES} if (on_nodes or on_server) and _exchanges(run, on_nodes, on_server) else names


def _plans_modules(run: Run) -> "list[Module]":
    plan, made = copy.copy(run.plan), None
    if overrides(plan, "optimizer"):
        model = run.framework.build(plan, run.settings.seed)
        set_context(plan, round=1)
        try:
            made = plan.optimizer(model)  # type: ignore[attr-defined]
        except AttributeError as error:  # It may use what `data` sets, which runs on the nodes only.
            if error.obj is not plan:
                raise
            if may_use_declearn(run.source):
                raise PlanError(
                    f"`optimizer` is called here too, to find its modules, and `data` has not set self.{error.name} "
                    f"here. Give it a default in the class, as in `{error.name} = 1`."
                ) from None
    if isinstance(made, dict) and not own_loop(plan):
        raise OptimizerError("`optimizer` may return a dict of several only in a plan with its own `step`.")
    optimizers = made.values() if isinstance(made, dict) else [made]
    return [module for optimizer in optimizers if is_pipeline(optimizer) for module in optimizer.modules]


def _uses_scaffold(run: Run, on_nodes: "Sequence[Module]", on_server: "Sequence[Module]") -> bool:
    clients, servers = (
        [module.name.removeprefix(f"{SCAFFOLD}-") for module in scaffold_modules(modules)]
        for modules in (on_nodes, on_server)
    )
    for found, wrong, where in ((clients, "server", "The plan's optimizer"), (servers, "client", "server_optimizer")):
        if len(found) > 1 or wrong in found:
            raise OptimizerError(f"{where} may have one Scaffold module, of its own side, but has: {listed(found)}.")
    if not run.settings.scaffold and bool(clients) != bool(servers):
        raise OptimizerError("Scaffold needs its module on both sides. Add the other, or pass scaffold=True.")
    used = bool(run.settings.scaffold or clients)
    if used and (hook := own_loop(run.plan)):
        raise OptimizerError(f"Scaffold corrects each gradient, so it cannot be used with a plan's own `{hook}`.")
    return used


def _exchanges(run: Run, on_nodes: "Sequence[Module]", on_server: "Sequence[Module]") -> bool:
    from fedmq.shared.optim.exchange import Exchange

    nodes, server = Exchange(on_nodes), Exchange(on_server)
    for unheard, sender, receiver in (
        (nodes.unheard(server), "The plan's optimizer", "server_optimizer"),
        (server.unheard(nodes), "server_optimizer", "the plan's optimizer"),
    ):
        if unheard:
            raise OptimizerError(
                f"{sender} sends the aux variables {listed(map(repr, unheard))}. Give {receiver} a module with that "
                "aux_name and a `process_aux_var`."
            )
    if nodes and server and getattr(run.plan, "local_parameters", None):
        raise OptimizerError(NOT_WITH_LOCAL)
    return bool(nodes and server)
