"""A batch is a tensor, or tensors in any nesting of dicts, lists and tuples."""

from collections.abc import Callable, Mapping
from typing import Any


def mapped(function: Callable[[Any], object], content: Any) -> Any:
    """Apply `function` to each tensor or other leaf of a batch, and keep the nesting.

    A container that has its own `to` method, as a tokenizer's output does, counts as one leaf.
    """
    if isinstance(content, Mapping) and not hasattr(content, "to"):
        return {key: mapped(function, item) for key, item in content.items()}
    if isinstance(content, list | tuple) and not hasattr(content, "to"):
        items = [mapped(function, item) for item in content]
        return type(content)(*items) if hasattr(content, "_fields") else type(content)(items)
    return function(content)
