from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RevokeRequest(_message.Message):
    __slots__ = ("name", "fingerprint")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprint: str
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class RunId(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: str
    def __init__(self, run: _Optional[str] = ...) -> None: ...

class BatchId(_message.Message):
    __slots__ = ("batch",)
    BATCH_FIELD_NUMBER: _ClassVar[int]
    batch: int
    def __init__(self, batch: _Optional[int] = ...) -> None: ...

class ObjectName(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class ListAuditRequest(_message.Message):
    __slots__ = ("limit",)
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    limit: int
    def __init__(self, limit: _Optional[int] = ...) -> None: ...

class ModelVersion(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("content",)
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    def __init__(self, content: _Optional[bytes] = ...) -> None: ...

class DroneStatus(_message.Message):
    __slots__ = ("name", "state", "detail", "last_contact", "fingerprint", "model", "sent_mb", "received_mb")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    LAST_CONTACT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SENT_MB_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_MB_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: str
    detail: str
    last_contact: str
    fingerprint: str
    model: int
    sent_mb: float
    received_mb: float
    def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., detail: _Optional[str] = ..., last_contact: _Optional[str] = ..., fingerprint: _Optional[str] = ..., model: _Optional[int] = ..., sent_mb: _Optional[float] = ..., received_mb: _Optional[float] = ...) -> None: ...

class TrainingStatus(_message.Message):
    __slots__ = ("state", "reason", "remedy", "run", "stage", "done", "total", "round", "step", "phase", "cohort", "curves_json", "requests", "awaited", "cancellable")
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    COHORT_FIELD_NUMBER: _ClassVar[int]
    CURVES_JSON_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    CANCELLABLE_FIELD_NUMBER: _ClassVar[int]
    state: str
    reason: str
    remedy: str
    run: str
    stage: str
    done: int
    total: int
    round: int
    step: str
    phase: str
    cohort: _containers.RepeatedScalarFieldContainer[str]
    curves_json: str
    requests: int
    awaited: _containers.RepeatedScalarFieldContainer[str]
    cancellable: bool
    def __init__(self, state: _Optional[str] = ..., reason: _Optional[str] = ..., remedy: _Optional[str] = ..., run: _Optional[str] = ..., stage: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., round: _Optional[int] = ..., step: _Optional[str] = ..., phase: _Optional[str] = ..., cohort: _Optional[_Iterable[str]] = ..., curves_json: _Optional[str] = ..., requests: _Optional[int] = ..., awaited: _Optional[_Iterable[str]] = ..., cancellable: _Optional[bool] = ...) -> None: ...

class PrivacyStatus(_message.Message):
    __slots__ = ("enabled", "epsilon_spent", "epsilon_budget", "delta")
    ENABLED_FIELD_NUMBER: _ClassVar[int]
    EPSILON_SPENT_FIELD_NUMBER: _ClassVar[int]
    EPSILON_BUDGET_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    enabled: bool
    epsilon_spent: float
    epsilon_budget: float
    delta: float
    def __init__(self, enabled: _Optional[bool] = ..., epsilon_spent: _Optional[float] = ..., epsilon_budget: _Optional[float] = ..., delta: _Optional[float] = ...) -> None: ...

class FleetStatus(_message.Message):
    __slots__ = ("address", "drones", "training", "privacy", "current_model", "objects", "model_error", "quarantined_batches")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DRONES_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_FIELD_NUMBER: _ClassVar[int]
    CURRENT_MODEL_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    MODEL_ERROR_FIELD_NUMBER: _ClassVar[int]
    QUARANTINED_BATCHES_FIELD_NUMBER: _ClassVar[int]
    address: str
    drones: _containers.RepeatedCompositeFieldContainer[DroneStatus]
    training: TrainingStatus
    privacy: PrivacyStatus
    current_model: int
    objects: _containers.RepeatedScalarFieldContainer[str]
    model_error: str
    quarantined_batches: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, address: _Optional[str] = ..., drones: _Optional[_Iterable[_Union[DroneStatus, _Mapping]]] = ..., training: _Optional[_Union[TrainingStatus, _Mapping]] = ..., privacy: _Optional[_Union[PrivacyStatus, _Mapping]] = ..., current_model: _Optional[int] = ..., objects: _Optional[_Iterable[str]] = ..., model_error: _Optional[str] = ..., quarantined_batches: _Optional[_Iterable[int]] = ...) -> None: ...

class ModelRecord(_message.Message):
    __slots__ = ("version", "parent", "created", "cohort", "rounds", "seconds", "current", "promoted", "note", "balanced_accuracy", "scores_json", "metrics_json", "batches", "file_missing")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    COHORT_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    CURRENT_FIELD_NUMBER: _ClassVar[int]
    PROMOTED_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    BALANCED_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    SCORES_JSON_FIELD_NUMBER: _ClassVar[int]
    METRICS_JSON_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    FILE_MISSING_FIELD_NUMBER: _ClassVar[int]
    version: int
    parent: int
    created: str
    cohort: _containers.RepeatedScalarFieldContainer[str]
    rounds: int
    seconds: float
    current: bool
    promoted: bool
    note: str
    balanced_accuracy: float
    scores_json: str
    metrics_json: str
    batches: _containers.RepeatedScalarFieldContainer[int]
    file_missing: bool
    def __init__(self, version: _Optional[int] = ..., parent: _Optional[int] = ..., created: _Optional[str] = ..., cohort: _Optional[_Iterable[str]] = ..., rounds: _Optional[int] = ..., seconds: _Optional[float] = ..., current: _Optional[bool] = ..., promoted: _Optional[bool] = ..., note: _Optional[str] = ..., balanced_accuracy: _Optional[float] = ..., scores_json: _Optional[str] = ..., metrics_json: _Optional[str] = ..., batches: _Optional[_Iterable[int]] = ..., file_missing: _Optional[bool] = ...) -> None: ...

class ModelList(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelRecord]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelRecord, _Mapping]]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("batch", "created", "state", "note", "drones", "images", "in_current_model")
    class ImagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BATCH_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    DRONES_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    IN_CURRENT_MODEL_FIELD_NUMBER: _ClassVar[int]
    batch: int
    created: str
    state: str
    note: str
    drones: _containers.RepeatedScalarFieldContainer[str]
    images: _containers.ScalarMap[str, int]
    in_current_model: bool
    def __init__(self, batch: _Optional[int] = ..., created: _Optional[str] = ..., state: _Optional[str] = ..., note: _Optional[str] = ..., drones: _Optional[_Iterable[str]] = ..., images: _Optional[_Mapping[str, int]] = ..., in_current_model: _Optional[bool] = ...) -> None: ...

class BatchList(_message.Message):
    __slots__ = ("batches",)
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    batches: _containers.RepeatedCompositeFieldContainer[Batch]
    def __init__(self, batches: _Optional[_Iterable[_Union[Batch, _Mapping]]] = ...) -> None: ...

class AuditEvent(_message.Message):
    __slots__ = ("time", "actor", "action", "detail")
    TIME_FIELD_NUMBER: _ClassVar[int]
    ACTOR_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    time: str
    actor: str
    action: str
    detail: str
    def __init__(self, time: _Optional[str] = ..., actor: _Optional[str] = ..., action: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...

class AuditEventList(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[AuditEvent]
    def __init__(self, events: _Optional[_Iterable[_Union[AuditEvent, _Mapping]]] = ...) -> None: ...
