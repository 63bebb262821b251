"""Any of fedmq's own models, which travel as JSON and run no researcher's code."""

from functools import cache, lru_cache

import pydantic

from fedmq.shared.algorithms.affine import Affine
from fedmq.shared.algorithms.forest import Forest
from fedmq.shared.algorithms.predictions import Predictor
from fedmq.shared.errors import ProtocolError

BuiltIn = Predictor | Forest | Affine


@lru_cache(16)
def restored(text: str) -> BuiltIn:
    try:
        return _adapter().validate_json(text)
    except pydantic.ValidationError:
        raise ProtocolError("A model is malformed.") from None


@cache
def _adapter() -> pydantic.TypeAdapter[BuiltIn]:
    return pydantic.TypeAdapter(BuiltIn)
