"""A host and a port."""

import ipaddress
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from fedmq.shared.errors import ConfigError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(f"//{text.strip()}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            host, port = "", None
        plain = host.replace(".", "").replace("-", "").replace("_", "").replace(":", "").isalnum()
        if not (plain and port) or parts.path or parts.username:
            raise ConfigError(f"{text!r} is not an address. Write HOST:PORT, such as broker.example.org:5671.")
        return cls(host, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
