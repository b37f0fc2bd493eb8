"""Delivery of the current model and of the backbone to drones."""

import threading
from collections.abc import Mapping

from skymend_common.model.backbone import Backbone
from skymend_common.model.model import Model
from skymend_common.stubs.sums_pb2 import DeliveryReceipt, ModelDelivery
from skymend_server.rounds.cohort import Cohort

_MAX_BACKBONE_BYTES_IN_FLIGHT = 256 << 20
"""The server holds a copy of each message until it is sent, so a large fleet gets the backbone in groups."""
_BACKBONE_SEMAPHORE = threading.BoundedSemaphore(2)
"""Limits the threads that send the backbone at once, for the same reason."""


def deliver_model(cohort: Cohort, nodes: Mapping[str, int]) -> None:
    """Send the current model to `nodes`."""
    registry = cohort.home.registry
    version = registry.get_current_version()
    send_delivery(cohort, nodes, *build_delivery(version, registry.load_model(version)))


def build_delivery(version: int, model: Model) -> tuple[ModelDelivery, Backbone]:
    """Return the message that installs `model` as `version`, and the backbone that it needs."""
    include_backbone = bool(model.recipe.cnn)  # A CNN's network is trained, so it is not the pinned backbone.
    delivery = ModelDelivery(
        version=version,
        model=model.to_bytes(include_backbone),
        backbone_digest="" if include_backbone else model.backbone.digest,
    )
    return delivery, model.backbone


def send_delivery(cohort: Cohort, nodes: Mapping[str, int], delivery: ModelDelivery, backbone: Backbone) -> None:
    """Send `delivery` to `nodes`. `backbone` is sent only to those that report it missing."""
    receipts: dict[str, DeliveryReceipt] = {}
    cohort.call_clients("query.deliver", nodes, delivery, DeliveryReceipt, receipts.__setitem__)
    if retry_nodes := {name: nodes[name] for name, receipt in receipts.items() if receipt.missing_digests}:
        retry_nodes = deliver_backbone(cohort, retry_nodes, backbone)
        cohort.call_clients("query.deliver", retry_nodes, delivery, DeliveryReceipt, receipts.__setitem__)


def deliver_backbone(cohort: Cohort, nodes: Mapping[str, int], backbone: Backbone) -> dict[str, int]:
    """Send `backbone` to `nodes` as a delivery without a model, and return the nodes that acknowledged it."""
    if not nodes:
        return {}
    with _BACKBONE_SEMAPHORE:
        blob = backbone.to_bytes()
        delivery = ModelDelivery(backbone_digest=backbone.digest, blobs={backbone.digest: blob})
        group_size = max(1, _MAX_BACKBONE_BYTES_IN_FLIGHT // len(blob))
        pending = list(nodes.items())
        accepted: dict[str, int] = {}
        for start in range(0, len(pending), group_size):
            group = dict(pending[start : start + group_size])
            accepted |= cohort.call_clients("query.deliver", group, delivery, DeliveryReceipt, lambda *reply: None)
    return accepted
