"""The signature of a researcher's function, whose annotations may name what only a type checker knows."""

import inspect
import sys
from collections.abc import Callable


def of(function: Callable[..., object]) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # It would evaluate them now.
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)
