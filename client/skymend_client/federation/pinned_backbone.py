"""The only network that a drone runs on its images. The server sends it, and it must match the owner's digest."""

from collections.abc import Mapping
from dataclasses import replace

from skymend_client.state.home import DroneHome
from skymend_common.model.backbone import Backbone
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import FleetError, InputError


class PinnedBackbone:
    def __init__(self, home: DroneHome) -> None:
        self._home = home
        self._backbone: Backbone | None = None

    def get_backbone(self) -> Backbone | None:
        """Return the backbone, if present. A corrupt or no longer pinned file is deleted, so the server resends it."""
        pinned_digest = self._home.settings.backbone
        path = self._home.backbone_file
        if self._backbone is None and path.exists():
            try:
                self._backbone = Backbone.from_bytes(path.read_bytes())
            except InputError:
                path.unlink()
        if self._backbone is not None and self._backbone.digest != pinned_digest:
            self._backbone = None
            path.unlink(missing_ok=True)
        return self._backbone

    def get_model_backbone(self, digest: str) -> Backbone | None:
        """Return the backbone `digest` if it is the pinned one, with or without its cell network.

        A fleet that has adopted the cell network can therefore still roll back to its earlier models.
        """
        backbone = self.get_backbone()
        if backbone and backbone.digest != digest:
            backbone = replace(backbone, cell_network=b"")
        return backbone if backbone and backbone.digest == digest else None

    def find_missing_blobs(self, digest: str, blobs: Mapping[str, bytes]) -> list[str]:
        """Store the backbone `digest` from `blobs` if it is needed, and return `[digest]` if it is still missing."""
        if self.get_model_backbone(digest):
            return []
        if digest != self._home.settings.backbone:
            raise FleetError(
                "the server uses another backbone than the pinned one: "
                f"the owner may accept it with `skymend drone configure --backbone {digest:.64}`",
                code="backbone_not_pinned",
            )
        if digest in blobs:
            if Backbone.from_bytes(blobs[digest]).digest != digest:
                raise FleetError(
                    f"the backbone that the server sent does not match the pinned digest {digest}",
                    code="backbone_blob_mismatch",
                )
            write_atomic(self._home.backbone_file, blobs[digest])
        return [] if self.get_backbone() else [digest]
