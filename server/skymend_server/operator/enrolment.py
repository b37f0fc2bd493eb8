"""Invitations. This is the only code that reads the enrolment key, and the running server never calls it."""

import re
from datetime import timedelta
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding

from skymend_common.identity.certificates import MAX_LIFETIME, Identity, Role, compute_fingerprint, encode_der
from skymend_common.identity.invitation import encode_invitation
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE
from skymend_common.stubs.link_pb2 import Invitation
from skymend_common.utils.errors import InputError
from skymend_server.state.home import ServerHome

MAX_INVITATION_HOURS = 24 * 90


def create_invitation(home: ServerHome, enrolment_key_path: Path, name: str, hours: float, backbone_digest: str) -> str:
    """Return an invitation for the drone `name` that expires after `hours`, and pins `backbone_digest`."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name) or name in ("server", "operator"):
        raise InputError(
            f"{name!r} is not a valid drone name: use up to 63 letters, digits, dots and dashes, as in north-1",
            code="invitation_invalid_name",
        )
    if not 0 < hours <= MAX_INVITATION_HOURS:
        raise InputError(
            f"--hours must be more than 0 and at most {MAX_INVITATION_HOURS}, got {hours}",
            code="invitation_hours_out_of_range",
        )
    if len(home.members.get_active_fingerprints()) >= MAX_COHORT_SIZE:
        raise InputError(f"a fleet holds at most {MAX_COHORT_SIZE} drones: revoke one first", code="fleet_full")
    authority = _load_enrolment_authority(home, enrolment_key_path)
    invitee = home.link_authority.issue_identity(name, Role.INVITEE, timedelta(hours=hours))
    home.members.add_invitation(name, compute_fingerprint(invitee.certificate), invitee.certificate.not_valid_after_utc)
    home.audit.record_event("operator", "invited", name)
    intermediate = authority.issue_certificate(invitee.key.public_key(), name, Role.INTERMEDIATE, MAX_LIFETIME)
    invitation = Invitation(
        address=home.get_public_address(),
        link_authority=encode_der(home.link_authority.certificate),
        enrolment_authority=home.trust_store.authority_der,
        private_key=invitee.serialize_key(Encoding.DER),
        link_certificate=encode_der(invitee.certificate),
        intermediate_certificate=encode_der(intermediate),
        backbone_digest=backbone_digest,
    )
    return encode_invitation(invitation)


def _load_enrolment_authority(home: ServerHome, path: Path) -> Identity:
    if not path.is_file():
        raise InputError(
            f"the enrolment key is not at {path}: give its path with --enrolment-key", code="enrolment_key_not_found"
        )
    authority = Identity.load(path)
    if encode_der(authority.certificate) != home.trust_store.authority_der:
        raise InputError(
            f"{path} is another fleet's key: give the one that `server init` created for this fleet",
            code="enrolment_key_mismatch",
        )
    return authority
