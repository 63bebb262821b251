"""Shamir's (1979) sharing of a 32-byte secret: any `threshold` shares give it back, and fewer say nothing."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

PRIME = 2**256 + 297
SIZE = 33  # bytes of a share


def split(secret: bytes, count: int, threshold: int) -> list[bytes]:
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret, "big")]
    shares = []
    for x in range(1, count + 1):
        value = 0
        for coefficient in coefficients:
            value = (value * x + coefficient) % PRIME
        shares.append(value.to_bytes(SIZE, "big"))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """The keys are the shares' positions in the result of `split`. Wrong or too few shares give a wrong secret."""
    weights = _lagrange(tuple(position + 1 for position in shares))
    value = sum(weight * int.from_bytes(share, "big") for weight, share in zip(weights, shares.values(), strict=True))
    return (value % PRIME % 2**256).to_bytes(32, "big")


@lru_cache(8)
def _lagrange(xs: tuple[int, ...]) -> list[int]:
    whole = math.prod(xs)
    return [whole // x * pow(math.prod(other - x for other in xs if other != x), -1, PRIME) % PRIME for x in xs]
