"""Quarantine: a batch that contradicts the others is kept out of training until the operator accepts or drops it."""

import logging
from collections.abc import Sequence

from skymend_common.training.batch_checks import find_contradicting_batches
from skymend_server.state.home import ServerHome

_ACCEPTED_NOTE = "the operator accepted it"
"""Stored as the batch's note, where it also marks the batch as trusted, so it must not be reworded."""


def quarantine_contradicting_batches(home: ServerHome, batch_ids: Sequence[int]) -> list[int]:
    """Quarantine those of the active `batch_ids` that contradict the others, and return the rest.

    A batch of the current model, or one that the operator accepted, is trusted.
    """
    trusted_ids = {batch.batch_id for batch in home.batches.list_batches("active") if batch.note == _ACCEPTED_NOTE}
    trusted_ids.update(home.registry.get_current_batch_ids())
    if len(batch_ids) < 2 or trusted_ids.issuperset(batch_ids):
        return list(batch_ids)
    totals = {batch_id: sums for batch_id in sorted(batch_ids) if (sums := home.batches.load_totals(batch_id))}
    reasons = find_contradicting_batches(totals, trusted_ids & totals.keys())
    for batch_id, reason in reasons.items():
        home.batches.set_state(batch_id, "quarantined", reason)
        home.audit.record_event("server", "quarantined batch", f"{batch_id}: {reason}", logging.WARNING)
    return [batch_id for batch_id in batch_ids if batch_id not in reasons]


def accept_batch(home: ServerHome, batch_id: int) -> None:
    """Make the batch `batch_id` active, and exempt it from later quarantine."""
    home.batches.set_state(batch_id, "active", _ACCEPTED_NOTE)
    home.audit.record_event("operator", "accepted batch", str(batch_id))
