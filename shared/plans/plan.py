"""What plans of every framework share: fields, and a text that stands alone."""

import copy
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar, Literal, TypeVar, dataclass_transform

from fedmq.shared.errors import PlanError
from fedmq.shared.plans import fields
from fedmq.shared.text import listed

Predicts = Literal["logits", "probabilities", "values"]
_P = TypeVar("_P", bound="Plan")


@dataclass_transform(kw_only_default=True)
class Plan:
    """The base of `TorchPlan`, `SklearnPlan` and `Analysis`.

    A plan's annotated class attributes are its fields, and the keyword arguments of its constructor. A field that
    holds numbers, booleans, None or `Literal` choices may change without a new approval. Any other value, such as
    free text, is written into the text that the owners approve.

    Attributes that hooks may read, and must not set:
        round: The number of the current round. The first is 1.
        assets: For each name in the experiment's `assets`, the path of that file or folder.
        framework: "torch", "sklearn" or "analysis".
    """

    framework: ClassVar[str]

    if TYPE_CHECKING:

        @property
        def round(self) -> int: ...
        @property
        def assets(self) -> Mapping[str, Path]: ...
    else:
        round = 0
        assets = MappingProxyType({})

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            raise PlanError(
                f"{cls.__name__} has an __init__, whose arguments would never reach the nodes. "
                "Declare them as fields instead, as in `hidden: int = 32`."
            )

    def __init__(self, **values: object) -> None:
        name, declared = type(self).__name__, fields.declared(type(self))
        if unknown := sorted(values.keys() - declared.keys()):
            raise PlanError(
                f"{name} has no field {listed(unknown)}. Its fields: {listed(declared)}. "
                "A field is a class attribute with an annotation."
            )
        library_members = [vars(cls) for cls in type(self).__mro__ if _is_library_class(cls)]
        for field, hint in declared.items():
            if any(callable(members.get(field)) for members in library_members):
                raise PlanError(f"{name} has a field {field}, which would hide the method of that name. Rename it.")
            if field not in values and not hasattr(self, field):
                raise PlanError(f"{name} needs a value for its field {field}.")
            value = values[field] if field in values else getattr(type(self), field)
            setattr(self, field, _fitted(f"{name}.{field}", value, hint))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in values_of(self).items())
        return f"{type(self).__name__}({arguments})"

    def source(self) -> str:
        """The text that nodes run and their owners approve: this class and all that it uses, as one module.

        Your own classes, functions and constants are copied in, and installed packages are imported. The same code
        always gives the same text. Raises `PlanError` if the plan uses something that cannot be written as text.
        """
        raise NotImplementedError  # `capture` builds on this class, so the plan of each framework calls it.


def _is_library_class(cls: type) -> bool:
    """Whether fedmq defines this class. `Plan` and its kinds must stay in one package for this."""
    return cls.__module__.startswith(f"{__package__}.")


def _fitted(label: str, value: object, hint: object) -> object:
    try:
        return fields.fitted(value, hint)
    except TypeError:
        wanted = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
        raise PlanError(f"{label} must be {wanted}, not {value!r}.") from None


def values_of(plan: Plan) -> dict[str, object]:
    """The value of each field, checked against its annotation."""
    declared = fields.declared(type(plan))
    return {
        name: _fitted(f"{type(plan).__name__}.{name}", getattr(plan, name), hint) for name, hint in declared.items()
    }


def variable_values(plan: Plan) -> dict[str, object]:
    """The fields that a request may set without a new approval. The others are written into the plan's text."""
    declared = fields.declared(type(plan))
    return {name: value for name, value in values_of(plan).items() if fields.may_vary(value, declared[name])}


def overrides(plan: Plan, hook: str) -> bool:
    """Whether the researcher has defined this hook, in place of fedmq's default."""
    owner = next(cls for cls in type(plan).__mro__ if hook in vars(cls))
    return not _is_library_class(owner)


def own_loop(plan: Plan) -> str | None:
    """The hook by which the plan takes its own steps, if it has one."""
    hooks = ("train_round", "step") if plan.framework == "torch" else ()
    return next((hook for hook in hooks if overrides(plan, hook)), None)


def copied(plan: _P) -> _P:
    """One whose hooks can change neither the plan nor the lists and dicts in its fields."""
    other = copy.copy(plan)
    vars(other).update(copy.deepcopy(values_of(plan)))
    return other


def set_context(plan: Plan, **context: object) -> None:
    """Set `round` or `assets`, which the plan itself only reads."""
    vars(plan).update(context)
