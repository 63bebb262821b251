"""From a model's folder to the model. Each kind needs other packages, so only its own module is imported."""

from pathlib import Path

from fedmq.shared.models import folder
from fedmq.shared.models.model import Model


def load(path: Path, site: str | None = None) -> Model:
    description = folder.description_in(path, site)
    if description.setup.source:
        from fedmq.shared.models.plan_model import PlanModel

        return PlanModel.load(path, description)
    from fedmq.shared.models.built_in_model import BuiltInModel

    return BuiltInModel(description, path / folder.WEIGHTS)
