"""What a console is started with. Nothing in the console can change it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from fedmq.shared.errors import ConfigError


@dataclass(frozen=True)
class Settings:
    """Files are chosen from `folders`. `url` is its address behind a proxy, with no slash at the end.

    A session ends after `idle_seconds` without a request, and after `session_seconds` in any case.
    """

    folders: Sequence[Path] = ()
    url: str | None = None
    idle_seconds: float = 30 * 60
    session_seconds: float = 12 * 3600

    @classmethod
    def of(cls, folders: Sequence[Path], url: str | None) -> "Settings":
        folders = [folder.expanduser().resolve() for folder in folders]
        if absent := [folder for folder in folders if not folder.is_dir()]:
            raise ConfigError(f"--folder takes a folder that exists, and {absent[0]} is none.")
        return cls(folders, _address(url) if url else None)


def _address(url: str) -> str:
    """As a browser writes it."""
    try:
        parts = urlsplit(url)
        if parts.scheme == "https" and parts.hostname and parts.port != 0 and not (parts.query or parts.username):
            return f"https://{parts.netloc.lower().removesuffix(':443')}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise ConfigError(
        "--url takes an address such as https://fedmq.example.org. Passwords must not travel without TLS."
    )
