"""The sealing request of a batch, and repeating it over the whole batch when the backbone or the recipe changes."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace

from skymend_common.model.labels import Label, enumerate_labels
from skymend_common.model.recipe import Recipe
from skymend_common.secure_aggregation.release import ADMISSION_STEP
from skymend_common.stubs.sums_pb2 import RunConfig
from skymend_common.training.exchange import Request
from skymend_common.training.sealing import build_sealing_request, get_sealing_key
from skymend_common.transport.queries import encode_query
from skymend_server.rounds.aggregation import AggregationJob, AggregationRunner
from skymend_server.rounds.replies import pop_sample_counts
from skymend_server.state.batches import BatchRecord


def compute_sealing_key(recipe: Recipe, backbone_digest: str) -> str:
    """Return a hash of what the totals of one model's batches must have in common."""
    fields = get_sealing_key(recipe)
    return hashlib.sha256(json.dumps([backbone_digest, fields], sort_keys=True).encode()).hexdigest()


def build_batch_request(recipe: Recipe, labels: Iterable[str], client_count: int) -> Request:
    return build_sealing_request(recipe, list(map(Label.parse, labels)), client_count)


def renew_totals(runner: AggregationRunner, batch: BatchRecord, recipe: Recipe, backbone_digest: str) -> None:
    """Aggregate and store the sealed totals of `batch` for `recipe`. A private batch first has its labels admitted."""
    home = runner.cohort.home
    run_config = RunConfig(run_id=batch.key[:16], backbone_digest=backbone_digest)
    if batch.is_private:
        labels = list(map(str, enumerate_labels(home.settings.objects)))
        query, _ = encode_query(Request(ADMISSION_STEP, {"labels": labels}), run_config)
        sample_counts = pop_sample_counts(runner.run_job(AggregationJob(batch, query)))
        home.batches.set_sample_counts(batch.batch_id, sample_counts)
        batch = replace(batch, sample_counts=sample_counts)
    if batch.sample_counts:
        batch_recipe = recipe.model_copy(update={"held_out": batch.held_out})
        request = build_batch_request(batch_recipe, batch.sample_counts, len(batch.drones))
        totals = runner.run_job(AggregationJob(batch, *encode_query(request, run_config)))
        home.batches.save_totals(batch.batch_id, compute_sealing_key(recipe, backbone_digest), totals, request.settings)
        home.audit.record_event("server", "renewed the totals of batch", str(batch.batch_id))
