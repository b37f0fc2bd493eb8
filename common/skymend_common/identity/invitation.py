"""The encoding of an invitation as one line of text."""

import base64
import re
import zlib

from google.protobuf.message import DecodeError

from skymend_common.stubs.link_pb2 import Invitation
from skymend_common.utils.errors import InputError

_PREFIX = "skymend"
_VERSION = 1
_MAX_INVITATION_BYTES = 1 << 14
_MAX_TEXT_LENGTH = 1 << 20


def encode_invitation(invitation: Invitation) -> str:
    return f"{_PREFIX}{_VERSION}." + base64.urlsafe_b64encode(zlib.compress(invitation.SerializeToString())).decode()


def parse_invitation(text: str) -> Invitation:
    """Extract the invitation from `text`, which an email or chat client may have wrapped, quoted or surrounded."""
    unwrapped = re.sub(r"[\s>\\=\u00ad\u200b]", "", text[:_MAX_TEXT_LENGTH])
    pattern = rf"{_PREFIX}(\d{{1,4}})\.(?=([\w-]{{64,{2 * _MAX_INVITATION_BYTES}}}))"
    matches = re.findall(pattern, unwrapped, re.ASCII | re.I)
    if not matches:
        raise InputError(
            "the text holds no invitation: give the text or the file that `skymend server enrol` wrote",
            code="invitation_not_found",
        )
    if len(matches) > 1:
        raise InputError(
            f"the text holds {len(matches)} invitations: give only this drone's", code="invitation_ambiguous"
        )
    version, body = matches[0]
    if version != str(_VERSION):
        raise InputError(
            f"the invitation has version {version}, from a newer Skymend: upgrade this one",
            code="invitation_newer_version",
        )
    try:
        decompressor = zlib.decompressobj()  # It stops at the end of the stream, so trailing text is ignored.
        compressed = base64.urlsafe_b64decode(body + "A" * (-len(body) % 4))
        content = decompressor.decompress(compressed, _MAX_INVITATION_BYTES)
        if not decompressor.eof:
            raise ValueError("the zlib stream is truncated")
        return Invitation.FromString(content)
    except (ValueError, zlib.error, DecodeError) as error:
        raise InputError(
            "the invitation is truncated or altered: copy all of it again", code="invitation_corrupt"
        ) from error
