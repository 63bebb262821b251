"""The X.509 certificates with which members and the broker recognise each other. They protect no content."""

import ipaddress
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedmq.shared.errors import ConfigError

AUTHORITY_DAYS = 20 * 365
DEFAULT_DAYS = 2 * 365
WARNING = timedelta(days=30)
# Every certificate is valid from this day, so that neither a fast clock here nor a slow one there keeps it from use.
_BEGINNING = datetime(2000, 1, 1, tzinfo=UTC)
_WRITTEN = datetime(2025, 1, 1, tzinfo=UTC)  # A clock before this is certainly wrong.


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def public_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.public_key().public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint)


def public_key(point: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)


def expiry(pem: str) -> datetime:
    return x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc


def names(pem: bytes, hosts: Sequence[str]) -> bool:
    """Whether a broker's certificate is good for all these hosts."""
    named = x509.load_pem_x509_certificate(pem).extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return all(_host_name(host) in named for host in hosts)


def plausible_time() -> datetime:
    """The time, unless the clock was reset, which would give certificates that have already expired."""
    now = datetime.fromtimestamp(time.time(), UTC)
    if now < _WRITTEN:
        raise ConfigError(f"This machine's clock says {now:%Y-%m-%d}. Set it, and run the command again.")
    return now


class Issuer:
    """A federation's certificate authority."""

    def __init__(self, federation: str, key: ec.EllipticCurvePrivateKey) -> None:
        self._name, self._key = f"fedmq federation {federation}", key

    def own(self) -> str:
        """The authority's self-signed certificate. Like the others, it is PEM text."""
        return self._issue(self._name, self._key.public_key(), AUTHORITY_DAYS, [])

    def has_signed(self, pem: bytes) -> bool:
        """Whether this is a certificate of ours, unchanged."""
        try:
            certificate = x509.load_pem_x509_certificate(pem)
            signed = certificate.tbs_certificate_bytes
            self._key.public_key().verify(certificate.signature, signed, ec.ECDSA(hashes.SHA256()))
        except (ValueError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            return False
        return True

    def for_member(self, login: str, key: ec.EllipticCurvePublicKey, days: float) -> str:
        return self._issue(login, key, days, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])

    def for_broker(self, hosts: Sequence[str], key: ec.EllipticCurvePublicKey, days: float) -> str:
        names = x509.SubjectAlternativeName([_host_name(host) for host in dict.fromkeys(hosts)])
        return self._issue("fedmq broker", key, days, [names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])])

    def _issue(
        self, subject: str, key: ec.EllipticCurvePublicKey, days: float, extensions: Sequence[x509.ExtensionType]
    ) -> str:
        now = plausible_time()
        authority = subject == self._name
        usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=authority,
            crl_sign=authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            x509.CertificateBuilder()
            .subject_name(_common_name(subject))
            .issuer_name(_common_name(self._name))
            .public_key(key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(_BEGINNING)
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.BasicConstraints(ca=authority, path_length=0 if authority else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
