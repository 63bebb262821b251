"""The columns that look as if they identify patients, by their names or by their values.

Nothing is decided here. A column that is found waits for its owner to name it as the identifier, hide it or open it.
So a column found by mistake costs one answer, and the rules lean towards asking.
"""

import re
import unicodedata

import numpy as np

from fedmq.node.datasets.reading import Reading
from fedmq.shared.serde.tensors import Array
from fedmq.shared.spelling import Spelled
from fedmq.shared.table import DATE, FLOAT, INTEGER, RECORD_NUMBER, TEXT, Series, Table

NAME, BIRTH_DATE, CONTACT, OWN_TEXT = (
    "a name",
    "a date of birth",
    "a way to reach someone",
    "text of each patient's own",
)

_MANY_VALUES = 10  # With fewer distinct values, only its name can give a column away.
_MOST_VISITS = 25  # rows for each value, on average, above which the values are categories and not people
_LIFETIMES = 30  # years that dates of birth span, and the dates of a study seldom do
_TIMESTAMPS = range(1_200_000_000, 2_100_000_000)  # seconds since 1970, from 2008 to 2036
_SAMPLE = 1000  # distinct values that are looked at

_PERSON = "patient|patienten|paciente|paziente|pat|pt|subject|subj|usubj|participant|person|individual|client|member"
_RECORD = "record|medical ?record|chart|case|fall|dossier|insurance|social ?security|nhs|national|passport"
_NUMBER = "id|ids|identifier|no|nr|num|number|nummer|numero"
_BY_NAME = {
    RECORD_NUMBER: (
        rf"\b(mrn|ssn|ipp|nir|bsn|pesel|uuid|guid|pid|accession|personnummer)\b"
        rf"|\b({_PERSON}) ?({_NUMBER}|code|key|ref)\b|\b({_RECORD}) ?({_NUMBER})\b|\bhospital ?(no|number)\b"
        rf"|\b({_NUMBER}) (of |de |du )?({_PERSON}|dossier)\b"
        r"|^(id|identifier|identifiant|patient|subject|participant)$"
    ),
    NAME: (
        rf"\b(first|last|given|family|full|middle|maiden|sur|fore|vor|nach|mother|father|kin|{_PERSON}) ?names?\b"
        r"|^(name|names|nom|nome|nombre|naam|initials)$|\b(prenom|apellidos?|cognome|achternaam|voornaam)\b"
    ),
    BIRTH_DATE: (
        r"\b(dob|ddn|birthday|born|geburtsdatum|geboortedatum|brthdtc)\b|\bbirth ?(date|dt|datetime)\b"
        r"|\b(date|fecha|data) ?(of|de|di)? ?(birth|naissance|nacimiento|nascita)\b"
    ),
    CONTACT: r"\b(e ?mail|phone|telephone|telefon|tel|fax|address|adresse|street|post ?code|postal|zip|zipcode|plz)\b",
}
_BY_TEXT = {
    CONTACT: r"\S+@\S+\.\w+|(\+|\(?0)[\d ()./-]{8,}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}",
    NAME: r"[^\W\d_a-z][^\W\d_]+([ ,^'-]+[^\W\d_a-z][^\W\d_]*\.?){1,3}",
    RECORD_NUMBER: r"[\d -]{6,}|[0-9a-fA-F-]{16,}",
}


def unsettled(table: Table, reading: Reading) -> dict[str, str]:
    """What each such column looks like. `table` is as researchers would get it, so what is hidden is gone."""
    opened, found = Spelled(dict.fromkeys(reading.open)), {}
    for name, series in table.columns.items():
        in_file = reading.name_in_file(name)
        if name in (table.identifier, *table.paths) or in_file in opened or series.values.ndim > 1:
            continue
        if kind := _kind([_words(name), _words(in_file)], series):
            found[name] = kind
    return found


def repeating_record_number(table: Table, reading: Reading) -> str | None:
    """Of the columns that were hidden or opened in a table as it was read, the one that groups rows by patient.

    Hiding a record number does not make a patient's visits independent. Of several, such as a patient's and a stay's,
    it is the one with the fewest values.
    """
    sizes = {}
    for name in map(table.columns.own, (*reading.hide, *reading.open)):
        series = table.columns.get(name)
        if series and series.values.ndim == 1 and _kind([_words(name)], series) == RECORD_NUMBER:
            present = _present(series)
            if _MANY_VALUES <= (distinct := len(np.unique(present))) < len(present):
                sizes[name] = distinct
    return min(sizes, key=sizes.__getitem__, default=None)


def _present(series: Series) -> Array:
    return series.values[~series.missing(np.arange(len(series.values)))]


def _kind(names: list[str], series: Series) -> str | None:
    present = _present(series)
    distinct = np.unique(present)
    if len(distinct) <= 2:
        return None
    for kind, pattern in _BY_NAME.items():
        if any(re.search(pattern, name) for name in names):
            return kind
    mostly_distinct = 2 * len(distinct) >= len(present)
    if mostly_distinct and any(re.search(r"\bid\b", name) for name in names):
        return RECORD_NUMBER
    if len(distinct) < _MANY_VALUES:
        return None
    if series.type == DATE:
        return _kind_of_years(present.view("datetime64[us]").astype("datetime64[Y]").astype(np.int64))
    if len(distinct) * _MOST_VISITS < len(present):
        return None
    if series.type == TEXT:
        labels = [series.categories[code] for code in distinct[:: max(1, len(distinct) // _SAMPLE)]]
        return _kind_of_text(labels) or (OWN_TEXT if mostly_distinct else None)
    return _kind_of_numbers(distinct) if series.type in (INTEGER, FLOAT) else None


def _kind_of_text(labels: list[str]) -> str | None:
    for kind, pattern in _BY_TEXT.items():
        if sum(bool(re.fullmatch(pattern, label)) for label in labels) >= 0.8 * len(labels):
            return kind
    # P0001, P0002 and so on. The codes of diagnoses start with many different letters.
    prefixes = {code and code[1] for code in (re.fullmatch(r"(\D+)\d+", label) for label in labels)}
    return RECORD_NUMBER if len(prefixes) == 1 and None not in prefixes else None


def _kind_of_numbers(distinct: Array) -> str | None:
    """Record numbers are long and of one length. Counts and prices vary in length, or are rounded."""
    if not np.isfinite(distinct).all() or distinct[0] < 100_000 or (distinct % 1).any():
        return None
    if len(str(int(distinct[0]))) != len(str(int(distinct[-1]))) or (distinct % 10 == 0).mean() > 0.5:
        return None
    if distinct[0] >= _TIMESTAMPS.start and distinct[-1] < _TIMESTAMPS.stop:
        return None
    years, months, days = distinct // 10_000, distinct // 100 % 100, distinct % 100
    if ((years >= 1880) & (years <= 2100) & (months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all():
        return _kind_of_years(years)
    return RECORD_NUMBER


def _kind_of_years(years: Array) -> str | None:
    earliest, latest = np.quantile(years, [0.05, 0.95], method="nearest")
    return BIRTH_DATE if _LIFETIMES < latest - earliest < 4 * _LIFETIMES else None


def _words(name: str) -> str:
    """PatientID, patient_id and "Patient-Id" all give "patient id"."""
    unaccented = unicodedata.normalize("NFKD", name.replace("#", " no")).encode("ascii", "ignore").decode()
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", unaccented)).lower()
