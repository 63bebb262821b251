"""What a researcher is told about a plan's error, beside its type and its line. No hint holds anything of the data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

MADE_UP_ROW = (
    "With `dp`, `data` is first called on a made-up row. It has a column's real labels only if its owner has declared "
    "them, with `fedmq node dataset update NAME --categories COLUMN=A,B`."
)
ALONE = "With `dp`, `data` is given one patient's rows at a time, and `loss` a batch of one row."
MAY_BE_EMPTY = "After `where`, a node of a secure sum may have no rows. A step then returns zeros of the usual shapes."
_BY_KIND = {
    PermissionError: "A plan has no network, reads only its dataset and assets, and writes only to its own folder.",
    MemoryError: "It ran out of memory, or reached the node's max_memory_mib.",
    ModuleNotFoundError: "`cohort.submit(plan)` lists the packages that each node lacks.",
}
# By torch's own words, which are not passed on.
_BY_WORDS = {
    r"expected (target dtype to be|scalar type) Long": (
        "Classes must be int64, and `tensors` gives a true-or-false or decimal target as float32. In `loss`, pass "
        "`target.long()`."
    ),
    r"Found dtype Long but expected Float|Float can't be cast to the desired output type Long": (
        "This needs floats, and `tensors` gives an integer or text target as int64. In `loss`, pass `target.float()`."
    ),
}


@contextmanager
def hinting(hint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(hint)
        raise


def about(error: BaseException, kind: type[BaseException]) -> list[str]:
    noted = [hint for hint in (MADE_UP_ROW, ALONE, MAY_BE_EMPTY) if hint in getattr(error, "__notes__", ())]
    by_kind = [hint for cause, hint in _BY_KIND.items() if issubclass(kind, cause)]
    by_words = [hint for words, hint in _BY_WORDS.items() if re.search(words, str(error))]
    return by_kind or by_words[:1] or noted[:1]
