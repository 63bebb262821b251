"""Seeds that depend on their purpose alone, not on what ran before or on any library's version."""

import hashlib


def derive(*parts: int | str) -> int:
    """A 63-bit seed for the purpose that `parts` spell out."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
