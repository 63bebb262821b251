"""What every worker may read: Python's libraries, wherever this environment finds them, and the system's own files."""

import importlib.metadata
import importlib.util
import json
import mimetypes
import os
import site
import sys
import sysconfig
import zoneinfo
from collections.abc import Iterator
from functools import cache
from pathlib import Path

# What libraries read as they load. None of these tells of the host's people, its network or its secrets.
_SYSTEM = [
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"),
    *("/etc/localtime", "/etc/timezone", "/usr/share/zoneinfo", "/etc/locale.alias", "/usr/share/locale"),
    *("/etc/os-release", "/etc/lsb-release", "/etc/debian_version", "/etc/redhat-release"),
    *("/etc/fonts", "/usr/share/fonts", "/usr/local/share/fonts", "/usr/share/fontconfig"),
    *("/etc/ssl/openssl.cnf", "/etc/ssl/certs/ca-certificates.crt", "/usr/share/ca-certificates"),
    *("/etc/pki/tls/openssl.cnf", "/etc/pki/ca-trust/extracted", "/etc/crypto-policies", "/usr/share/crypto-policies"),
    *(*mimetypes.knownfiles, "/usr/share/mime", "/etc/magic", "/usr/share/misc/magic.mgc"),
    *("/dev/urandom", "/dev/random", "/dev/zero", "/proc/version", "/proc/sys/crypto"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/loadavg", "/proc/vmstat", "/proc/zoneinfo"),
    *("/sys/devices/system", "/sys/fs/cgroup", "/sys/kernel/mm"),
]


def python_path() -> list[str]:
    """PYTHONPATH, without the empty entries that would stand for whichever folder is current."""
    return [str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


@cache
def readable() -> list[Path]:
    """Files, and folders with all that is in them."""
    package = Path(sys.modules["fedmq"].__path__[0])
    paths: list[str | os.PathLike[str]] = [
        *_SYSTEM,
        *zoneinfo.TZPATH,  # conda's Python has time zones of its own
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")),
        *(Path(prefix) / "lib" for prefix in (sys.prefix, sys.base_prefix)),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *python_path(),
        package,
        *(package / name for name in ("broker", "node", "researcher", "shared")),  # links, in a checkout
    ]
    whole = [Path(path).resolve() for path in paths]
    added = (entry for entry in searched() if not any(entry.is_relative_to(folder) for folder in whole))
    return [*whole, *(path.resolve() for entry in added for path in _importable(entry)), *_editable()]


def searched() -> list[Path]:
    """The folders that imports list. The folder of the program that started this process is not one for a worker."""
    return [Path(entry).resolve() for entry in sys.path[0 if sys.flags.safe_path else 1 :] if os.path.isabs(entry)]  # noqa: PTH117


def can_read(path: str | Path) -> bool:
    """Whether `path` lies where every worker may read it, or for a folder list the names in it."""
    real = Path(path).resolve()
    return any(real.is_relative_to(folder) for folder in (*readable(), *(searched() if real.is_dir() else ())))


def _importable(entry: Path) -> list[Path]:
    """Of a path that a .pth file has added. It may be someone's project, with data beside its code."""
    if not entry.is_dir() or any(entry.glob("*.dist-info")):
        return [entry]
    packages = [marker.parent for pattern in ("*/__init__.py", "*/*/__init__.py") for marker in entry.glob(pattern)]
    return [*packages, *(path for pattern in ("*.py", "*.so", "*.egg-info") for path in entry.glob(pattern))]


def _editable() -> Iterator[Path]:
    """The packages of the editable installs that have an import hook, and so are on no path."""
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if not origin.get("dir_info", {}).get("editable"):
            continue
        for name in (distribution.read_text("top_level.txt") or "").split():
            if name.isidentifier() and (spec := importlib.util.find_spec(name)):
                locations = spec.submodule_search_locations or filter(None, [spec.origin])
                yield from (Path(location).resolve() for location in locations if Path(location).is_absolute())
