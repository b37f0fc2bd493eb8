"""The certificate chain by which a drone proves its enrolment to its peers, without trusting the server.

The enrolment key signs an intermediate certificate for an invitation's key, and that key certifies the key that the
drone generates. The server sees neither private key, so it cannot forge a member.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from skymend_common.identity.certificates import Role, compute_fingerprint, get_common_name, get_public_key, get_role
from skymend_common.stubs.sums_pb2 import Membership
from skymend_common.utils.errors import FleetError, InputError


@dataclass(frozen=True)
class Peer:
    """A drone whose certificate chain has been verified."""

    name: str
    key: ec.EllipticCurvePublicKey
    fingerprint: str
    invitation_fingerprint: str


@dataclass(frozen=True)
class TrustStore:
    """Accepts the drones that `authority_der` enrolled. A non-empty `roster` restricts them to those fingerprints."""

    authority_der: bytes
    """The enrolment certificate."""
    roster: frozenset[str] = frozenset()

    def verify_membership(self, membership: Membership) -> Peer:
        peer = _verify_chain(self.authority_der, membership.intermediate_certificate, membership.certificate)
        if self.roster and peer.fingerprint not in self.roster:
            raise FleetError(
                f"{peer.name} is not on this drone's pinned roster: its owner may add {peer.fingerprint}",
                code="membership_not_on_roster",
            )
        return peer


def parse_roster(text: str) -> list[str]:
    """Return the fingerprints in `text`, with any separators or quotes. Reject words that resemble a fingerprint."""
    words = re.findall(r"[0-9a-z]+", text.lower())
    for word in words:
        if len(word) != 32 and re.fullmatch(r"[0-9a-f]{12,}", word):
            raise InputError(
                f"a fingerprint must have 32 digits, got {len(word)} in {word:.70}: copy all of it again",
                code="roster_fingerprint_length",
            )
    fingerprints = [word for word in words if re.fullmatch(r"[0-9a-f]{32}", word)]
    if any(len(word) > 24 and word not in fingerprints for word in words) or (text.strip(" '\"") and not fingerprints):
        raise InputError(
            "roster must list fingerprints of 32 hexadecimal digits: `skymend drone status` shows each drone's",
            code="roster_invalid",
        )
    return list(dict.fromkeys(fingerprints))


@lru_cache(maxsize=1024)
def _verify_chain(authority_der: bytes, intermediate_der: bytes, leaf_der: bytes) -> Peer:
    try:
        authority, intermediate, leaf = map(x509.load_der_x509_certificate, (authority_der, intermediate_der, leaf_der))
        intermediate.verify_directly_issued_by(authority)
        leaf.verify_directly_issued_by(intermediate)
        if get_role(intermediate) != Role.INTERMEDIATE:
            raise ValueError("the issuer is not an intermediate certificate")
        return Peer(
            name=get_common_name(intermediate),
            key=get_public_key(leaf),
            fingerprint=compute_fingerprint(leaf),
            invitation_fingerprint=compute_fingerprint(intermediate),
        )
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise FleetError(
            "a membership was not signed by this fleet's enrolment key", code="membership_invalid_chain"
        ) from error
