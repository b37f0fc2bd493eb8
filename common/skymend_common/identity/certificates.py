"""P-256 keys and X.509 certificates, used for both TLS and the signatures in secure aggregation."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

SERVER_NAME = "skymend-server"
"""The DNS name in the server's certificate. Drones pin the authority, so the server's address may change."""

MAX_LIFETIME = timedelta(days=36500)
_MAX_CLOCK_SKEW = timedelta(days=1)
_ECDSA = ec.ECDSA(hashes.SHA256())
_PEM = serialization.Encoding.PEM
_DER = serialization.Encoding.DER


class Role(StrEnum):
    """The values are stored in certificates as the organizational unit, so they must not change."""

    AUTHORITY = "authority"
    INTERMEDIATE = "voucher"
    SERVER = "server"
    OPERATOR = "operator"
    INVITEE = "invitee"
    DRONE = "drone"


def generate_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def encode_der(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(_DER)


def encode_pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(_PEM)


def get_public_key(certificate: x509.Certificate) -> ec.EllipticCurvePublicKey:
    key = certificate.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError(f"the certificate must hold an elliptic-curve key, got {type(key).__name__}")
    return key


def get_common_name(certificate: x509.Certificate) -> str:
    return _get_subject_attribute(certificate, NameOID.COMMON_NAME)


def get_role(certificate: x509.Certificate) -> str:
    return _get_subject_attribute(certificate, NameOID.ORGANIZATIONAL_UNIT_NAME)


def compute_fingerprint(certificate: x509.Certificate) -> str:
    """Return a 128-bit hash of the public key of `certificate`, which is unchanged by renewal."""
    key = get_public_key(certificate).public_bytes(_DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(key).hexdigest()[:32]


def hash_parts(*parts: bytes) -> bytes:
    """Return the SHA-256 of `parts`. Each is length-prefixed, so that no two sequences have the same encoding."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(len(part).to_bytes(8, "big"))
        hasher.update(part)
    return hasher.digest()


def verify_signature(key: ec.EllipticCurvePublicKey, signature: bytes, *statement: bytes) -> bool:
    """Return whether `signature` is a valid signature of `statement` under `key`."""
    try:
        key.verify(signature, hash_parts(*statement), _ECDSA)
    except InvalidSignature:
        return False
    return True


@dataclass(frozen=True)
class Identity:
    """A private key and its certificate."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create_authority(cls, name: str) -> Self:
        """Return a self-signed certificate authority with the common name `name`."""
        key = generate_key()
        subject = _build_subject(name, Role.AUTHORITY)
        builder = _make_builder(subject, subject, key.public_key(), Role.AUTHORITY, MAX_LIFETIME)
        return cls(key, builder.sign(key, hashes.SHA256()))

    @classmethod
    def load(cls, path: Path) -> Self:
        content = path.read_bytes()
        try:
            key = serialization.load_pem_private_key(content, None)
            return cls.from_key_pair(key, x509.load_pem_x509_certificate(content))
        except ValueError as error:
            raise InputError(
                f"{path} holds no valid key and certificate: restore it from a backup", code="identity_file_corrupt"
            ) from error

    @classmethod
    def from_key_pair(cls, key: object, certificate: x509.Certificate) -> Self:
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
            raise ValueError("the key does not match the certificate")
        return cls(key, certificate)

    def save(self, path: Path) -> None:
        write_atomic(path, self.serialize_key() + encode_pem(self.certificate), 0o600)

    def serialize_key(self, encoding: serialization.Encoding = _PEM) -> bytes:
        return self.key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())

    def sign_statement(self, *statement: bytes) -> bytes:
        return self.key.sign(hash_parts(*statement), _ECDSA)

    def issue_certificate(
        self, key: ec.EllipticCurvePublicKey, name: str, role: Role, lifetime: timedelta
    ) -> x509.Certificate:
        """Sign a certificate that binds `key` to `name` and `role`, and expires after `lifetime`."""
        builder = _make_builder(_build_subject(name, role), self.certificate.subject, key, role, lifetime)
        return builder.sign(self.key, hashes.SHA256())

    def issue_identity(self, name: str, role: Role, lifetime: timedelta) -> "Identity":
        """Generate a key, and certify it as `issue_certificate` does."""
        key = generate_key()
        return Identity(key, self.issue_certificate(key.public_key(), name, role, lifetime))


def _get_subject_attribute(certificate: x509.Certificate, oid: x509.ObjectIdentifier) -> str:
    return "".join(str(attribute.value) for attribute in certificate.subject.get_attributes_for_oid(oid))


def _build_subject(name: str, role: Role) -> x509.Name:
    return x509.Name(
        [x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role), x509.NameAttribute(NameOID.COMMON_NAME, name)]
    )


def _make_builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, role: Role, lifetime: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer, subject, key, x509.random_serial_number(), now - _MAX_CLOCK_SKEW, now + lifetime
    )
    if role in (Role.AUTHORITY, Role.INTERMEDIATE):
        return builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    if role is Role.SERVER:
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
    usage = ExtendedKeyUsageOID.SERVER_AUTH if role is Role.SERVER else ExtendedKeyUsageOID.CLIENT_AUTH
    return builder.add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
