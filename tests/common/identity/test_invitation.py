import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymend_common.identity.invitation import encode_invitation, parse_invitation
from skymend_common.identity.membership import parse_roster
from skymend_common.stubs.link_pb2 import Invitation
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error

INVITATION = Invitation(address="fleet.example.org:7443", private_key=bytes(range(200)))
TEXT = encode_invitation(INVITATION)
LINES = textwrap.wrap(TEXT, 60, break_on_hyphens=False)


@pytest.mark.parametrize(
    "text",
    [
        "  " + "\r\n".join(LINES) + "\n",
        "".join(f"> > {line}\n" for line in LINES),
        "=\r\n".join(LINES),
        " \\\n".join(LINES),
        "\u200b".join(LINES),
        f"\ufeff{TEXT}",
        f'"{TEXT}"',
        f"\u201c{TEXT.capitalize()[:9]}{TEXT[9:]}\u201d.",
        f"```\n{TEXT.rstrip('=')}\n```",
        f"Hello Ana,\nrun skymend drone join with:\n\n{TEXT}\n\nBest wishes\nBo",
        f'{{"name": "north-1", "invitation": "{TEXT}"}}',
    ],
)
def test_parse_invitation_accepts_wrapped_and_quoted_text(text):
    assert parse_invitation(text) == INVITATION


def test_parse_invitation_rejects_two_invitations():
    with raises_error("invitation_ambiguous", 2, error_type=InputError):
        parse_invitation(f"{TEXT}\n{TEXT}")


def test_parse_invitation_rejects_decompression_bomb():
    with raises_error("invitation_corrupt", error_type=InputError):
        parse_invitation(encode_invitation(Invitation(private_key=bytes(10_000_000))))


def test_parse_invitation_rejects_truncated_text():
    significant_text = TEXT.rstrip("=A")  # The parser pads with zero bits, which restores a trailing "A".
    assert parse_invitation(significant_text) == INVITATION
    for length in range(len(significant_text)):
        with pytest.raises(InputError):
            parse_invitation(TEXT[:length])


@given(st.text())
def test_parse_invitation_rejects_arbitrary_text(text):
    with pytest.raises(InputError):
        parse_invitation("skymend1." + text)


def test_parse_invitation_rejects_newer_version():
    with raises_error("invitation_newer_version", "version 2", error_type=InputError):
        parse_invitation(TEXT.replace("skymend1", "skymend2"))


@pytest.mark.parametrize(
    "template", ["{a},{b}", "{a}; {b};\r\n", '["{a}", "{B}"]', "north-1: {a}\nnorth-2: {b}", "\ufeff{a} {b} {a}"]
)
def test_parse_roster_accepts_any_separator(template):
    first = "0f" * 16
    second = "e1" * 16
    assert parse_roster(template.format(a=first, b=second, B=second.upper())) == [first, second]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("north-1, north-2", "roster_invalid"),
        ("0f" * 15, "roster_fingerprint_length"),
        (f"{'0f' * 16} {'0o' * 16}", "roster_invalid"),
        (",", "roster_invalid"),
    ],
)
def test_parse_roster_rejects_malformed_fingerprints(text, code):
    with raises_error(code, error_type=InputError):
        parse_roster(text)
