"""A node's rules. They come from `policy.toml` in its home alone, and no request can loosen them."""

import dataclasses
import difflib
import io
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.messages import EVERYONE, Thresholds
from fedmq.shared.text import decoded, is_name, listed

USES = ("train", "evaluate", "stats", "boost", "pointers")


def _rule(default: object, meaning: str, kind: type = int, least: int = 1) -> Any:
    return field(default=default, metadata={"meaning": meaning, "kind": kind, "least": least})


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A node's rules, with the same keys as its `policy.toml`, which `fedmq node policy show` explains one by one.

    Give one to a simulation, to see what real nodes would refuse:

        fedmq.simulate(tables, policy=fedmq.Policy(min_rows=50, min_cell=10))
    """

    min_rows: int = _rule(10, "The fewest patients to train on, evaluate on or describe.")
    min_update_rows: int | None = _rule(None, "The fewest patients behind one update. Unset: min_rows.")
    min_cell: int = _rule(5, "The fewest patients behind a count that is released, or behind the name of a category.")
    rows_per_parameter: int = _rule(3, "The fewest patients for each parameter of a built-in regression.")
    require_secure: bool = _rule(False, "Whether updates, metrics and statistics leave only in a secure sum.", bool)
    min_secure_nodes: int = _rule(3, "The fewest nodes that a secure sum may be of.")
    secure_colluders: int = _rule(1, "How many other nodes in a secure sum may side with the researcher.", least=0)
    secure_thresholds: bool = _rule(
        False, "Whether thresholds apply to your own counts in a secure sum, not pooled ones.", bool
    )
    approval: bool = _rule(True, "Whether each plan needs your approval. Without, any allowed code runs.", bool)
    approval_days: int | None = _rule(
        None, "For how many days an approval lasts, unless you give its end. Unset: for good."
    )
    confine: bool = _rule(True, "Whether plans are cut off from the network, your keys and your other files.", bool)
    device: str = _rule("cpu", 'Where torch plans run: "cpu", "cuda", "cuda:N" or "mps".', str)
    threads: int | None = _rule(None, "Threads for each job. Unset: the cores, shared among concurrent_jobs.")
    concurrent_jobs: int = _rule(2, "How many jobs run at once.")
    max_queued: int = _rule(32, "The most waiting jobs, and the most undecided plans or studies, of one researcher.")
    max_steps: int = _rule(10_000_000, "The most training steps in one round.")
    max_seconds: int = _rule(86_400, "The longest that one job may run.")
    max_memory_mib: int | None = _rule(
        None, "The most memory that one job's processes may take together. Unset: no limit."
    )
    max_payload_mib: int = _rule(65_536, "The largest request or reply: weights and assets together.")
    max_researcher_mib: int | None = _rule(
        None, "The most disk for one researcher's runs, requests and scratch files. Unset: half of what others leave."
    )
    max_home_mib: int | None = _rule(None, "The most that the home may take. Unset: all but a margin of its disk.")
    keep_runs_days: int = _rule(180, "For how many days of service a quiet run is kept, unless it has local layers.")
    max_models_mib: int = _rule(4096, "The most that one researcher's delivered models may take.", least=0)
    objects: bool = _rule(False, "Whether all researchers may keep objects here, not only those with pointers.", bool)
    max_objects_mib: int = _rule(4096, "The most that one researcher's objects may take.")
    object_seconds: int = _rule(7 * 86_400, "How long an object that is not used is kept.")
    datasets: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for rule in RULES:
            value, kind, least = getattr(self, rule.name), rule.metadata["kind"], rule.metadata["least"]
            if value is None and rule.default is None:
                continue
            if type(value) is not kind or (kind is int and not least <= value < 2**40):
                wanted = {int: f"a whole number, {least} or more", bool: "true or false", str: "text"}[kind]
                raise ConfigError(f"{rule.name} must be {wanted}, not {value!r}.")
        if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", self.device):
            raise ConfigError(f'device must be "cpu", "cuda", "cuda:N" or "mps", not {self.device!r}.')
        if not isinstance(self.datasets, Mapping):
            raise ConfigError("datasets must hold one table for each dataset, as in [datasets.NAME].")
        for name, access in self.datasets.items():
            check_access(name, access)

    @property
    def thresholds(self) -> Thresholds:
        """The keys that decide what may leave the node."""
        return Thresholds(
            min_rows=self.min_rows,
            min_update_rows=self.min_update_rows or self.min_rows,
            min_cell=self.min_cell,
            rows_per_parameter=self.rows_per_parameter,
            local=self.secure_thresholds,
        )

    def uses(self, dataset: str, researcher: str) -> set[str]:
        """What `researcher` may do with `dataset`. Nothing is open by default."""
        access = self.datasets.get(dataset, {})
        if not {researcher, EVERYONE} & set(access.get("researchers", ())):
            return set()
        uses = set(access.get("allow", ()))
        return uses | {"evaluate"} if "train" in uses else uses


RULES = [rule for rule in dataclasses.fields(Policy) if rule.metadata]


def check_access(dataset: str, access: object) -> None:
    where = f"[datasets.{dataset}]"
    if not isinstance(access, Mapping):
        raise ConfigError(f"{where} must be a table with `allow` and `researchers`.")
    _check_keys(access, ("allow", "researchers"), f" in {where}")
    for key, names in access.items():
        if not isinstance(names, list | tuple) or not all(map(is_name, names)):
            raise ConfigError(f'{key} in {where} must be a list of names, such as ["a", "b"], not {names!r}.')
    if unknown := [use for use in access.get("allow", ()) if use not in USES]:
        raise ConfigError(f"{listed(unknown)} is not a use of a dataset. The uses are {listed(USES)}.")


def _check_keys(given: Iterable[str], known: Sequence[str], where: str = "") -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {listed(known, 20)}."
            if where and key in (rule.name for rule in RULES):
                hint = "It belongs above the first [datasets] table."
            raise ConfigError(f"{key!r} is not a key{where}. {hint}")


def rule_from(name: str, text: str) -> object:
    """The value of a rule, from its text on a command line or in a form. No text means its default, as None."""
    _check_keys([name], [rule.name for rule in RULES])
    kind = next(rule.metadata["kind"] for rule in RULES if rule.name == name)
    value: object = (text := text.strip()) or None
    if kind is bool:
        value = {"true": True, "false": False}.get(text.lower(), value)
    if kind is int and re.fullmatch(r"-?[0-9]{1,18}", text):
        value = int(text)
    if value is not None:
        Policy(**{name: value})  # type: ignore[arg-type]
    return value


def describe(policy: Policy, comment_defaults: bool = False) -> str:
    """`policy` as TOML, with the meaning of each key."""
    lines = []
    for rule in RULES:
        value = getattr(policy, rule.name)
        setting = f"{rule.name} =" if value is None else tomlkit.dumps({rule.name: value}).strip()
        commented = value is None or (comment_defaults and value == rule.default)
        lines.append(f"# {rule.metadata['meaning']}\n{'# ' * commented}{setting}\n")
    return "\n".join([*lines, tomlkit.dumps({"datasets": policy.datasets}) if policy.datasets else ""])


class PolicyFile:
    def __init__(self, home: Path) -> None:
        self.path = home / "policy.toml"
        self._cached: tuple[bytes, Policy] | None = None

    def write(self, policy: Policy) -> None:
        heading = "# This node's rules. Uncomment a line to change it, then run `fedmq node policy check`.\n\n"
        files.write(self.path, heading + describe(policy, comment_defaults=True))

    def read(self) -> Policy:
        """The policy as the file says now."""
        raw, cached = self._raw(), self._cached
        if cached is None or cached[0] != raw:
            cached = self._cached = raw, self._parsed(raw)
        return cached[1]

    def set_access(self, dataset: str, access: Mapping[str, Sequence[str]] | None) -> None:
        """Change or remove one dataset's table, and leave the owner's comments and other keys as they are."""
        self.read()
        text = decoded(self._raw())
        if access is not None:
            # tomlkit is slow to read many tables. Adding one needs none of that, wherever TOML allows it.
            appended = f"{text.rstrip()}\n\n{tomlkit.dumps({'datasets': {dataset: access}})}".encode()
            with suppress(ConfigError):
                self._cached = appended, self._parsed(appended)
                files.write(self.path, appended)
                return
        document = tomlkit.parse(text)
        tables = document.setdefault("datasets", tomlkit.table(is_super_table=True))
        if access is None:
            tables.pop(dataset, None)
        else:
            tables[dataset] = access
        files.write(self.path, tomlkit.dumps(document))

    def set_rules(self, rules: Mapping[str, object]) -> None:
        """A rule of None is taken out. The owner's comments and other keys stay as they are."""
        _check_keys(rules, [rule.name for rule in RULES])
        document = tomlkit.parse(decoded(self._raw()))
        for name, value in rules.items():
            if value is None:
                document.pop(name, None)
            else:
                document[name] = value
        self._parsed(text := tomlkit.dumps(document).encode())
        files.write(self.path, text)

    def _raw(self) -> bytes:
        try:
            with io.FileIO(self.path) as file:  # without a buffer, since each request reads it several times
                return file.readall()
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _parsed(self, raw: bytes) -> Policy:
        try:
            settings = tomllib.loads(decoded(raw))
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{self.path} is not valid TOML: {error}") from None
        try:
            _check_keys(settings, [rule.name for rule in dataclasses.fields(Policy)])
            return Policy(**settings)
        except ConfigError as error:
            raise ConfigError(f"{self.path}: {error}") from None
