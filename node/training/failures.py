"""What a researcher is told of an error in a worker. Its own words may quote patients' data, so they stay private."""

import errno
import linecache
import os
import re
import traceback
from types import FrameType

from fedmq.node.training import hints
from fedmq.shared.errors import FedmqError
from fedmq.shared.plans.loading import FILE_PREFIX
from fedmq.shared.serde.messages import Failure

_MOST_LINES = 8
# An error in a loader's worker is raised again here, with the worker's traceback as its text.
_QUOTED_FRAME = re.compile(rf'^  File "({re.escape(FILE_PREFIX)}\w+>)", line (\d{{1,7}}), in (\S+)$', re.MULTILINE)


def of(error: BaseException) -> Failure:
    """Public are the words that fedmq itself wrote, and else the error's type and the plan's lines that led to it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, FedmqError) and _is_ours(frames[-1]):
        cause = error.__cause__  # such as the error of a plan's own optimizer module
        return of(cause) if cause and _in_plan(cause) else Failure.of(error)
    in_plan = _in_plan(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and not in_plan:
        return Failure("OSError", os.strerror(error.errno))
    kind = MemoryError if "can't allocate memory" in str(error) else type(error)
    if in_plan:
        innermost, *callers = in_plan
        lines = [f"The plan raised {kind.__name__} at its {innermost}", *(f"called from {one}" for one in callers)]
    else:
        function = next(filter(_is_ours, reversed(frames)), frames[0]).f_code.co_name
        lines = [f"{kind.__name__} was raised outside the plan's own lines, in fedmq's {function}."]
    message = "\n".join([*lines, *hints.about(error, kind)])
    return Failure("PlanError", message, "".join(traceback.format_exception(error))[-20_000:])


def _in_plan(error: BaseException) -> list[str]:
    """The innermost first, and each once: the depth of a recursion could follow the data."""
    frames = [(one.filename, one.lineno or 0, one.name) for one in traceback.extract_tb(error.__traceback__)]
    frames += [
        (file, int(number), name)
        for file, number, name in _QUOTED_FRAME.findall(str(error))
        if any(f"def {name}(" in line for line in linecache.getlines(file))
    ]
    described = (
        f"line {number}, in {name}:\n    {text}"
        for file, number, name in reversed(frames)
        if file.startswith(FILE_PREFIX) and (text := linecache.getline(file, number).strip())
    )
    return list(dict.fromkeys(described))[:_MOST_LINES]


def _is_ours(frame: FrameType) -> bool:
    spec = frame.f_globals.get("__spec__")  # The worker's own module runs under the name __main__.
    return bool(spec and spec.name.startswith("fedmq."))
