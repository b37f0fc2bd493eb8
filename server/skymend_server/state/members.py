"""The membership of each drone: invited, active, revoked or left."""

from dataclasses import dataclass
from datetime import datetime

from skymend_common.identity.membership import Peer
from skymend_common.utils.database import Database, get_utc_timestamp
from skymend_common.utils.errors import FleetError, InputError


@dataclass(frozen=True)
class MemberRecord:
    name: str
    state: str
    invitation_fingerprint: str
    expiry_time: str
    fingerprint: str
    last_contact: str
    model_version: int


class MemberStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list_members(self) -> list[MemberRecord]:
        query = "SELECT name, state, invitation, expires, fingerprint, last_contact, model FROM members ORDER BY name"
        return [MemberRecord(*row) for row in self._database.fetch_rows(query)]

    def get_active_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of each active member, by name."""
        query = "SELECT name, fingerprint FROM members WHERE state = 'active'"
        return {row["name"]: row["fingerprint"] for row in self._database.fetch_rows(query)}

    def get_expected_names(self) -> set[str]:
        """Return the names of the active members, and of the drones with an unexpired invitation."""
        query = "SELECT name FROM members WHERE state = 'active' OR state = 'invited' AND expires > ?"
        return {row[0] for row in self._database.fetch_rows(query, get_utc_timestamp())}

    def add_invitation(self, name: str, invitation_fingerprint: str, expiry_time: datetime) -> None:
        """Store an invitation for `name`, which invalidates any earlier one."""
        statement = """INSERT INTO members (name, state, invitation, expires) VALUES (?1, 'invited', ?2, ?3)
            ON CONFLICT DO UPDATE SET state = 'invited', invitation = ?2, expires = ?3, fingerprint = ''
            WHERE state != 'active'"""
        values = name, invitation_fingerprint, expiry_time.isoformat(timespec="seconds")
        if not self._database.execute_write(statement, *values):
            raise InputError(
                f"{name} is already enrolled: choose another name, or revoke it first", code="member_already_enrolled"
            )

    def redeem_invitation(self, peer: Peer) -> None:
        """Activate `peer`. This is idempotent for the same key, in case the first reply was lost."""
        statement = """UPDATE members SET state = 'active', fingerprint = ?1 WHERE name = ?2 AND invitation = ?3
            AND (state = 'invited' AND expires > ?4 OR state = 'active' AND fingerprint = ?1)"""
        values = peer.fingerprint, peer.name, peer.invitation_fingerprint, get_utc_timestamp()
        if not self._database.execute_write(statement, *values):
            raise FleetError(
                "the invitation was already used, withdrawn or expired: ask the operator for a new one",
                code="invitation_not_redeemable",
            )

    def check_active(self, name: str, fingerprint: str) -> None:
        if self.get_active_fingerprints().get(name) != fingerprint:
            raise FleetError(
                f"{name} was revoked or has left the fleet: ask the operator for a new invitation",
                code="member_not_active",
            )

    def end_membership(self, name: str, state: str, fingerprint: str | None = None) -> None:
        """Set the `state` of `name` to "revoked" or "left".

        If `fingerprint` is given, the drone must still have it. That of an unused invitation is "".
        """
        statement = "UPDATE members SET state = ?1 WHERE name = ?2 AND fingerprint = coalesce(?3, fingerprint)"
        if self._database.execute_write(statement, state, name, fingerprint):
            return
        if self._database.fetch_row("SELECT 1 FROM members WHERE name = ?", name):
            change = "was invited again" if fingerprint else "has joined the fleet"
            raise InputError(
                f"{name} {change} meanwhile, and is not revoked: review its new state first", code="member_changed"
            )
        raise InputError(f"no drone is named {name}: `skymend server status` lists them", code="member_not_found")

    def record_contact(self, name: str, timestamp: str, model_version: int) -> None:
        """Store that `name` had `model_version` at `timestamp`, unless a later contact is stored."""
        statement = "UPDATE members SET last_contact = ?1, model = ?2 WHERE name = ?3 AND last_contact <= ?1"
        self._database.execute_write(statement, timestamp, model_version, name, durable=False)
