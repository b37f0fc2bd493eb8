"""The public API matches its snapshot, `public_api.txt`, which was first taken from version 0.2.0."""

from tests.support.public_api import describe_public_api, read_snapshot


def test_public_api_has_no_removal_or_change():
    assert sorted(read_snapshot() - describe_public_api()) == []


def test_public_api_additions_are_recorded():
    additions = sorted(describe_public_api() - read_snapshot())
    assert additions == [], "record the additions with `python -m tests.support.public_api`"
