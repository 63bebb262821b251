"""Bringing a node's optimizer to the run's round, after rounds that it sat out or a fork that changed its settings."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim.model import is_a
from fedmq.shared.optim.wrappers import BaseOptimizer, DeclearnOptimizer, NativeTorchOptimizer


def sit_out(optimizer: BaseOptimizer, rounds: int) -> None:
    """Move an optimizer's schedulers past the rounds that its node took no part in. One that follows the loss stays."""
    if isinstance(optimizer, DeclearnOptimizer):
        from fedmq.shared.optim.pipeline import schedulers_of

        for scheduler in schedulers_of(optimizer.optimizer):
            for _ in range(rounds):
                scheduler.on_round_start()
    elif isinstance(optimizer, NativeTorchOptimizer) and optimizer.scheduler:
        follows_loss = is_a(optimizer.scheduler, "torch.optim.lr_scheduler", "ReduceLROnPlateau")
        with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler that steps before its optimizer.
            for _ in range(0 if follows_loss else rounds):
                optimizer.scheduler.step()


def take_over(optimizer: BaseOptimizer, state: Mapping[str, Any], rounds: int, sat_out: int) -> None:
    """Go on from the `state` of an optimizer that a plan built with other fields, after so many `rounds` of the run.

    Moments last where they fit. The settings are the new ones, and a schedule stands where it would by now.
    """
    if isinstance(optimizer, NativeTorchOptimizer):
        new, old = optimizer.optimizer.state_dict(), state.get("optimizer", {})
        if _outline(new) == _outline(old):
            optimizer.optimizer.load_state_dict(new | {"state": old["state"]})
            _keep_rates(optimizer, state)
    else:
        with suppress(OptimizerError):
            optimizer.set_state(state)
            rounds = sat_out
    sit_out(optimizer, rounds)


def _outline(state_dict: Mapping[str, Any]) -> list[dict[str, object]]:
    """What decides which moments a torch optimizer has: its kind, its groups, and its switches."""

    def switch(key: str, value: object) -> object:
        return value if key == "params" or isinstance(value, bool) else key == "momentum" and bool(value)

    groups = state_dict.get("param_groups", ())
    return [{key: switch(key, value) for key, value in group.items() if key != "initial_lr"} for group in groups]


def _keep_rates(optimizer: NativeTorchOptimizer, state: Mapping[str, Any]) -> None:
    """A rate that followed the loss stays as far below its start as it was. One that the plan set lasts too."""
    scheduler, saved = optimizer.scheduler, state.get("scheduler") or {}
    follows_loss = is_a(scheduler, "torch.optim.lr_scheduler", "ReduceLROnPlateau") and "num_bad_epochs" in saved
    groups = zip(optimizer.optimizer.param_groups, state["optimizer"]["param_groups"], state["built"], strict=True)
    for group, old, built in groups:
        if follows_loss and built["lr"]:
            group["lr"] = group["lr"] * (old["lr"] / built["lr"])
        elif not scheduler and "initial_lr" not in old and group["lr"] == built["lr"]:
            group["lr"] = old["lr"]
    if follows_loss:
        vars(scheduler).update(
            {key: saved[key] for key in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")}
        )
