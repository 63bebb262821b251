"""The columns that look as if they identify patients, by their names or by their values.

A column that is found waits for its owner to name it as the identifier, hide it or open it. So a column found by
mistake costs one answer, and the rules lean towards asking.
"""

import re
import unicodedata

import numpy as np
import pandas as pd

from fedmq.node.state.reading import Reading
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.data.split import BY_CHANCE
from fedmq.shared.data.table import CODE, DATE, FLOAT, INTEGER, OWN_TEXT, RECORD_NUMBER, TEXT, Series, Table
from fedmq.shared.serde.tensors import Array

NAME, BIRTH_DATE, CONTACT = "a name", "a date of birth", "a way to reach someone"

_MANY_VALUES = 10  # With fewer distinct values, only its name can give a column away.
_MOST_VISITS = 25  # rows for each value, on average, above which the values are categories and not people
_LIFETIMES = 30  # years that dates of birth span, and the dates of a study seldom do
_TIMESTAMPS = range(1_200_000_000, 2_100_000_000)  # seconds since 1970, from 2008 to 2036
_LEAST_SERIAL = 100_000
_SAMPLE = 1000  # distinct values that are looked at

_PERSON = "patient|patienten|paciente|paziente|pat|pt|subject|subj|usubj|participant|person|individual|client|member"
_RECORD = "record|medical ?record|chart|case|fall|dossier|insurance|social ?security|nhs|national|passport"
_NUMBER = "id|ids|identifier|no|nr|nbr|num|number|nummer|numero"
_BY_NAME = {
    RECORD_NUMBER: (
        rf"\b(mrn|ssn|ipp|nir|bsn|pesel|uuid|guid|pid|eid|rid|seqn|accession|personnummer)\b"
        rf"|\b({_PERSON}) ?({_NUMBER}|code|key|ref)\b|\b({_RECORD}) ?({_NUMBER})\b|\b(hospital|hosp|ur) ?(no|number)\b"
        rf"|\b({_NUMBER}) (of |de |du )?({_PERSON}|dossier)\b"
        r"|^(id|identifier|identifiant|patient|subject|participant)$"
    ),
    NAME: (
        rf"\b(first|last|given|family|full|middle|maiden|sur|fore|vor|nach|mother|father|kin|{_PERSON}) ?names?\b"
        r"|^(names?|first|last|nom|nome|nombre|naam|initials)$|\b([fl]name|prenom|apellidos?|cognome|achternaam|voornaam)\b"
    ),
    BIRTH_DATE: (
        r"\b(dob|ddn|birthday|born|geb(urts)? ?datum|geboortedatum|brthdtc)\b|\bbirth ?(date|dt|datetime)\b"
        r"|\b(date|day|fecha|data) ?(of|de|di)? ?(birth|naissance|nacimiento|nascita)\b"
    ),
    CONTACT: r"\b(e ?mail|phone|telephone|telefon|tel|fax|address|adresse|street|post ?code|postal|zip|zipcode|plz)\b",
}
_BY_TEXT = {
    CONTACT: r"\S+@\S+\.\w+|(\+|\(?0)[\d ()./-]{8,}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}",
    NAME: r"[^\W\d_a-z][^\W\d_]+([ ,^'-]+[^\W\d_a-z][^\W\d_]*\.?){1,3}",
    CODE: r"[\d -]{6,}|[0-9a-fA-F-]{16,}",
}
_SOME_ID = r"\bid\b|(stay|visit|adm|encounter|study)id\b"
# Names that explain values which would otherwise look identifying.
_NO_PERSON = r"\b(site|cent(er|re)|hospital|clinic|ward|unit|arm|group|type|concept|drug|item|provider|doctor)\b"
_QUANTITY = r"\b(platelets?|plt|rbc|wbc|count|costs?|price|charges?|income|salary|amount|total|volume|load|dose)\b"
_EVENT = r"\b(dx|diagnos\w+|onset|start|end|admi\w+|discharge\w*|visit|event|exam\w*|death|surgery)\b"
_CLASSIFIED = r"\b(codes?|icd|diagnos\w+|dx|atc|procedure)\b"
_CHAPTER = r"(?![PS])[A-Z]"  # of a classification. P and S begin the codes of patients and of subjects, too.
_WRITTEN_DATE = r"(\d{4})[-/.]\d\d?[-/.]\d\d?([ T].*)?|\d\d?[-/.]\d\d?[-/.](\d{4})([ T].*)?"
_SHORT_VALUE = r"(?=.*\d).{1,7}"  # such as 120/80, 14:35 or C50.9


def unsettled(table: Table, reading: Reading) -> dict[str, str]:
    """The columns that look identifying and that the owner has not decided on, each with what it looks like.

    `table` is as researchers would get it, so hidden columns are already gone.
    """
    opened = Spelled(dict.fromkeys(reading.open))
    found = {}
    for name, series in table.columns.items():
        in_file = reading.name_in_file(name)
        if name in (table.identifier, *table.paths) or in_file in opened or series.values.ndim > 1:
            continue
        if kind := _kind([_words(name), _words(in_file), _words(series.description)], series):
            found[name] = kind
    return found


def repeating_record_number(table: Table, reading: Reading) -> str | None:
    """The hidden or opened column that groups rows by patient, if there is one. `table` is as it was read.

    Hiding a record number does not make a patient's visits independent. Of several, such as a patient's number and a
    stay's, this is the one with the fewest distinct values.
    """
    sizes = {}
    for name in map(table.columns.own, (*reading.hide, *reading.open)):
        series = table.columns.get(name)
        if not series or series.values.ndim > 1:
            continue
        kind = _kind([_words(name), _words(series.description)], series)
        if kind not in (RECORD_NUMBER, CODE):
            continue
        _, counts = series.counted()
        rows, distinct = counts.sum(), len(counts)
        repeats_by_chance = BY_CHANCE * rows if kind == CODE else 0
        if distinct >= _MANY_VALUES and rows - distinct > repeats_by_chance:
            sizes[name] = distinct
    return min(sizes, key=sizes.__getitem__, default=None)


def _kind(names: list[str], series: Series) -> str | None:
    """The kind of identifying column that this looks like, by one of its names or by its values. None if none."""

    def is_named(pattern: str) -> bool:
        return any(re.search(pattern, name) for name in names)

    by_name = next((kind for kind, pattern in _BY_NAME.items() if is_named(pattern)), None)
    if not (by_name or is_named(_SOME_ID)) and series.type in (INTEGER, FLOAT) and _has_small(series):
        return None  # only for speed: sorting every column would take longer than reading it
    present = series.values[~series.missing()]
    distinct = np.sort(pd.unique(present))
    if len(distinct) <= 2:
        return None
    if by_name:
        return by_name
    if len(distinct) < _MANY_VALUES:
        return None
    if (years := _years(series, distinct)) is not None:
        return None if is_named(_EVENT) else _kind_of_years(years)
    if len(distinct) * _MOST_VISITS < len(present) or is_named(_NO_PERSON):
        return None
    if is_named(_SOME_ID):
        return CODE
    if series.type == TEXT:
        mostly_distinct = 2 * len(distinct) >= len(present)
        return _kind_of_text(_labels(series, distinct), mostly_distinct, is_named(_CLASSIFIED))
    if series.type in (INTEGER, FLOAT) and not is_named(_QUANTITY) and _are_serials(distinct):
        return CODE
    return None


def _has_small(series: Series) -> bool:
    return bool((series.values[:_SAMPLE].astype(np.float64) < _LEAST_SERIAL).any())


def _labels(series: Series, distinct: Array) -> list[str]:
    """An evenly spaced sample of a text column's distinct labels."""
    return [series.categories[code] for code in distinct[:: max(1, len(distinct) // _SAMPLE)]]


def _years(series: Series, distinct: Array) -> Array | None:
    """The years in a column of dates, also of dates as text or as numbers such as 19540317. None for other columns."""
    if series.type == DATE:
        return distinct.view("datetime64[us]").astype("datetime64[Y]").astype(np.int64)
    if series.type == TEXT:
        dates = [re.fullmatch(_WRITTEN_DATE, label) for label in _labels(series, distinct)]
        return np.array([int(date[1] or date[3]) for date in dates if date]) if all(dates) else None
    if not 18_800_101 <= float(distinct[0]) <= float(distinct[-1]) <= 21_001_231:
        return None
    months, days = distinct // 100 % 100, distinct % 100
    is_date = (months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)
    return distinct // 10_000 if is_date.all() else None


def _kind_of_text(labels: list[str], mostly_distinct: bool, is_classified: bool) -> str | None:
    def most_match(pattern: str) -> bool:
        return sum(bool(re.fullmatch(pattern, label)) for label in labels) >= 0.8 * len(labels)

    if by_shape := next((kind for kind, pattern in _BY_TEXT.items() if most_match(pattern)), None):
        return by_shape
    # P0001, P0002 and so on. The codes of diagnoses start with many different letters, or all with C in oncology.
    prefixes = {code and code[1] for code in (re.fullmatch(r"(\D+)\d+", label) for label in labels)}
    if len(prefixes) == 1 and None not in prefixes:
        is_one_chapter = is_classified and not mostly_distinct and re.fullmatch(_CHAPTER, str(prefixes.pop()))
        return None if is_one_chapter else CODE
    return OWN_TEXT if mostly_distinct and not most_match(_SHORT_VALUE) else None


def _are_serials(distinct: Array) -> bool:
    """Whether sorted numbers look like record numbers: long, and of one length. Counts vary, or are rounded."""
    least, greatest = float(distinct[0]), float(distinct[-1])
    if not _LEAST_SERIAL <= least <= greatest < np.inf or (distinct % 1).any() or (distinct % 10 == 0).mean() > 0.5:
        return False
    are_times = _TIMESTAMPS.start <= least and greatest < _TIMESTAMPS.stop
    return len(str(int(least))) == len(str(int(greatest))) and not are_times


def _kind_of_years(years: Array) -> str | None:
    earliest, latest = np.quantile(years, [0.05, 0.95], method="nearest")
    return BIRTH_DATE if _LIFETIMES < latest - earliest < 4 * _LIFETIMES else None


def _words(name: str) -> str:
    """PatientID, patient_id and "Patient-Id" all give "patient id"."""
    unaccented = unicodedata.normalize("NFKD", name.replace("#", " no")).encode("ascii", "ignore").decode()
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", unaccented)).lower()
