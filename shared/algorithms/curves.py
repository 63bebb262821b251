"""What is said about a survival curve and about a cumulative incidence alike."""

from collections.abc import Iterable

from fedmq.shared.algorithms.course import Chance
from fedmq.shared.algorithms.survival_table import SurvivalTable


def chosen_bins(found: SurvivalTable, group: int | slice = slice(None)) -> list[float] | None:
    """The ends of the events' bins, if the nodes chose any."""
    if found.given or found.is_exact:
        return None
    has_events = found.rows[group, :, 1:].any(axis=-1).reshape(-1, len(found.timeline.ends))
    return found.timeline.ends[has_events.any(axis=0)].tolist()


def remarks(found: SurvivalTable, chances: Iterable[Chance]) -> list[str]:
    told = []
    if chosen_bins(found):
        told.append(
            f"Events are in {(found.rows[..., 1:] > 0).sum():,} bins, the finest that the nodes' thresholds allow."
        )
    if cut_short := [one.known_until for one in chances if one.known_until < one.course.last_time]:
        told.append(
            f"Past {min(cut_short):g} a curve ends early, since its bins are too wide to tell. A study with "
            "exact_times has all of it."
        )
    if found.given:
        told.append(
            f"This is a life table up to {found.timeline.ends[-1]:g}: a censored row is at risk for the share of its "
            "bin that it was followed for."
        )
    if found.weights is not found.rows:
        told.append("Counts are sums of weights, and the bands are robust.")
    if found.dropped:
        told.append(f"{found.dropped:,} rows with a missing value are left out.")
    return told


def heading(found: SurvivalTable) -> str:
    """Of the numbers at risk below a plot."""
    weighted = "" if found.weights is found.rows else ", weighted"
    return f"at risk{weighted}{'' if found.is_exact else ', estimated from bins'}"
