"""The commands' messages in the console's words: a flag becomes its field, and advice to run a command is left out."""

import re

from fedmq.node.state import options

_FIELDS = {option.flag: (name, option.label) for name, option in options.ALL.items()} | {
    "--query": ("sql", "Query"),
    "--allow": ("allow", "Uses"),
    "--until": ("until", "Last day"),
    "--from": ("from", "First day"),
    "--to": ("to", "Last day"),
    "--zone": ("zone", "Time zone"),
    "--study": ("study", "Study"),
    "--researcher": ("researcher", "Researcher"),
    "--dataset": ("dataset", "Dataset"),
}
_QUOTED = r"""(?<![\w.])(?:'[^'\n]*'|"[^"\n]*")(?!\w)"""  # a value from a file, which stays as it is
_VALUE = rf"{_QUOTED}|-?\d+(?:,\d+)*|(?:include|exclude|dmy|mdy|ymd|RAS|keep)\b|[.,](?= |$)"
_FLAG = re.compile(
    rf"{_QUOTED}|(?:\b(?P<verb>[Ss]ay|[Ss]ee(?: also)?|unless|or) )?(?P<flag>--[a-z][a-z-]*[a-z])"
    rf"(?:[ =](?P<value>{_VALUE})| (?:COLUMN|NAME|FILE|URL|sqlite:///FILE)\b| (?P<it>it)\b)?"
)
_ASK = "Ask whoever runs this machine to mend that."
_VERBS = {"Say": "Use ", "say": "use ", "unless": "unless it is among "}
_WITH_A_COMMAND = re.compile(r"(?:^|(?<=[.?!] ))(?:(?![.?!] )[^`])*`fedmq [^`]*`(?:`[^`]*`|(?![.?!] )[^`])*[.?!]? ?")


def reworded(message: str) -> str:
    """A message that is all about a command keeps its other words, which may have the cause."""
    words = _WITH_A_COMMAND.sub("", message).strip() or re.sub("`fedmq [^`]*`", "a command", message)
    return _FLAG.sub(_as_field, words).replace("`", "").strip()


def of_error(error: Exception) -> str:
    words = reworded(str(error))
    if isinstance(error, OSError):
        words = f"The console cannot use {error.filename or 'a file'}: {error.strerror or 'it does not answer'}."
    is_of_the_machine = re.search(r"/policy\.toml(:| is not)|: Permission denied", words) and _ASK not in words
    return f"{words.removesuffix('.')}. {_ASK}" if is_of_the_machine else words


def fields_in(message: str) -> list[str]:
    """In the order in which the message speaks of them."""
    flags = (found["flag"] for found in _FLAG.finditer(_WITH_A_COMMAND.sub("", message)))
    return [_FIELDS[flag][0] for flag in flags if flag in _FIELDS]


def _as_field(found: re.Match[str]) -> str:
    if found["flag"] not in _FIELDS:
        return found[0]
    label, value = _FIELDS[found["flag"]][1], (found["value"] or "").strip("'\"")
    verb = _VERBS.get(found["verb"], f"{found['verb']} ") if found["verb"] else ""
    if found["it"]:
        return f"{'or name' if found['verb'] else 'Name'} it in “{label}”"
    return f"{verb}“{label}: {value}”" if value else f"{verb}“{label}”"
