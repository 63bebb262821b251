"""Why a file cannot be read, and what its owner can do about it."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedmq.shared.errors import DataError, FedmqError

START_BYTES = 512
_UNPACK = "Unpack it"
_EXPORT = "Save its table as .csv or .xlsx"
_IN_A_FOLDER = "Register the folder that holds such files"
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
_FORMATS = {
    rb"%PDF-": ("a PDF document", _EXPORT),
    _TEXT + rb"(?i:<(!doctype|html|table|head|body|meta|style|div)\b|MIME-Version:)": ("a web page", _EXPORT),
    _TEXT + rb"<\?xml": ("XML", _EXPORT),
    _TEXT + rb'(\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*\[': ("JSON", _EXPORT),
    rb"\{\\rtf": ("a text document", _EXPORT),
    rb"7z\xbc\xaf|Rar!\x1a|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh\d1AY|.{257}ustar[\x00 ]": ("an archive", _UNPACK),
    rb"SQLite format 3\x00": ("a SQLite database", "Register it with --database sqlite:///FILE and --table NAME"),
    rb".{4}Standard (Jet|ACE) DB": ("an Access database", _EXPORT),
    rb".{128}DICM": ("a DICOM file", _IN_A_FOLDER),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*": ("an image", _IN_A_FOLDER),
    rb".{344}n[+i]1\x00": ("a NIfTI scan", _IN_A_FOLDER),
    rb"PK\x03\x04|\xd0\xcf\x11\xe0|PAR1[\x00-\x1f]|\$FL[23]|<stata_dta>": ("a gzipped file that is not text", _UNPACK),
    rb"\x93NUMPY": ("a single NumPy array", "Save it with numpy.savez"),
    rb"\x80[\x02-\x05]": (
        "a pickle, which could run code",
        "Save its table as Parquet, or its tensors with torch.save",
    ),
    rb"ARROW1|FEA1": ("a Feather file", "Save it as Parquet"),
    rb"\x89HDF": ("an HDF5 file", "Save its table as Parquet"),
    rb"RD[AX][23]\n|X\n\x00\x00\x00": ("R data", _EXPORT),
    rb"\*\*COMPRESSED\*\*": ("a SAS CPORT file", "Save it as .sas7bdat or .xpt"),
    rb"PARE[\x00-\x1f]|PARE.{0,3}\x00": ("an encrypted Parquet file", "Save it without encryption"),
    rb".{8}ENCRYPTED": ("an SPSS file with a password", "Save it without one"),
    rb"-----BEGIN PGP|Salted__|age-encryption\.org|\x8c\x0d\x04|\x85[\x01\x02].\x03": ("encrypted", "Decrypt it"),
}
_ARCHIVES = {"xl/workbook.bin": "a binary Excel workbook", "content.xml": "an OpenDocument file"}
_ARCHIVES |= {"word/document.xml": "a Word document"}


def require_no_other_format(start: bytes) -> None:
    """`start` has the first bytes of a file that would be read as a table of text."""
    for pattern, (kind, remedy) in _FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            raise DataError(f"This is {kind}, whatever its name says. {remedy}.")


def require_no_password(members: Sequence[zipfile.ZipInfo]) -> None:
    if any(member.flag_bits & 1 for member in members):
        raise DataError("This is an archive with a password. Unpack it.")


def other_archive(members: Sequence[zipfile.ZipInfo]) -> DataError:
    kind = next((_ARCHIVES[member.filename] for member in members if member.filename in _ARCHIVES), None)
    return DataError(f"This is {kind}. {_EXPORT}." if kind else f"This is a zip archive. {_UNPACK}.")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """For a broken file, the libraries raise errors of every class. Each becomes a DataError that names the file."""
    try:
        yield
    except DataError as error:
        raise DataError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    except FedmqError:
        raise
    except MemoryError:
        raise DataError(f"{path} does not fit in this machine's memory.") from None
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"{error.filename or path}: {error.strerror}.") from None
        is_packed = isinstance(error, EOFError | zlib.error | zipfile.BadZipFile | gzip.BadGzipFile)
        cause = "is cut short or damaged" if is_packed else "is cut short or damaged, or of a kind that cannot be read"
        said = f"{type(error).__name__}: {str(error)[:200]}"
        raise DataError(f"{path} {cause} ({said}). Export or copy it again.") from error
