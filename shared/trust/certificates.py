"""The X.509 certificates with which members and the broker recognise each other. They protect no content."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_DAYS = 20 * 365
DEFAULT_DAYS = 2 * 365
WARNING = timedelta(days=30)
_BACKDATED = timedelta(days=1)  # so that a slow clock does not refuse a new certificate


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def public_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.public_key().public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint)


def public_key(point: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)


def expiry(pem: str) -> datetime:
    return x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc


class Issuer:
    """A federation's certificate authority."""

    def __init__(self, federation: str, key: ec.EllipticCurvePrivateKey) -> None:
        self._name, self._key = f"fedmq federation {federation}", key

    def own(self) -> str:
        """The authority's self-signed certificate. Like the others, it is PEM text."""
        return self._issue(self._name, self._key.public_key(), AUTHORITY_DAYS, [])

    def for_member(self, login: str, key: ec.EllipticCurvePublicKey, days: float) -> str:
        return self._issue(login, key, days, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])

    def for_broker(self, hosts: Sequence[str], key: ec.EllipticCurvePublicKey, days: float) -> str:
        names = x509.SubjectAlternativeName([_host_name(host) for host in dict.fromkeys(hosts)])
        return self._issue("fedmq broker", key, days, [names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])])

    def _issue(
        self, subject: str, key: ec.EllipticCurvePublicKey, days: float, extensions: Sequence[x509.ExtensionType]
    ) -> str:
        now = datetime.now(UTC)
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
            .not_valid_before(now - _BACKDATED)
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
