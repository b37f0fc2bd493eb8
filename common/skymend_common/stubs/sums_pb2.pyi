from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Membership(_message.Message):
    __slots__ = ("intermediate_certificate", "certificate")
    INTERMEDIATE_CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    intermediate_certificate: bytes
    certificate: bytes
    def __init__(self, intermediate_certificate: _Optional[bytes] = ..., certificate: _Optional[bytes] = ...) -> None: ...

class Challenge(_message.Message):
    __slots__ = ("nonce",)
    NONCE_FIELD_NUMBER: _ClassVar[int]
    nonce: bytes
    def __init__(self, nonce: _Optional[bytes] = ...) -> None: ...

class ChallengeResponse(_message.Message):
    __slots__ = ("membership", "signature")
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    membership: Membership
    signature: bytes
    def __init__(self, membership: _Optional[_Union[Membership, _Mapping]] = ..., signature: _Optional[bytes] = ...) -> None: ...

class ModelDelivery(_message.Message):
    __slots__ = ("version", "model", "backbone_digest", "blobs")
    class BlobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BACKBONE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    version: int
    model: bytes
    backbone_digest: str
    blobs: _containers.ScalarMap[str, bytes]
    def __init__(self, version: _Optional[int] = ..., model: _Optional[bytes] = ..., backbone_digest: _Optional[str] = ..., blobs: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class DeliveryReceipt(_message.Message):
    __slots__ = ("missing_digests",)
    MISSING_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    missing_digests: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, missing_digests: _Optional[_Iterable[str]] = ...) -> None: ...

class RunConfig(_message.Message):
    __slots__ = ("run_id", "backbone_digest")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    BACKBONE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    backbone_digest: str
    def __init__(self, run_id: _Optional[str] = ..., backbone_digest: _Optional[str] = ...) -> None: ...

class NamedArray(_message.Message):
    __slots__ = ("name", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("run_config", "step", "settings_json", "arrays", "weighted", "noise_multiplier")
    RUN_CONFIG_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    run_config: RunConfig
    step: str
    settings_json: str
    arrays: _containers.RepeatedCompositeFieldContainer[NamedArray]
    weighted: bool
    noise_multiplier: float
    def __init__(self, run_config: _Optional[_Union[RunConfig, _Mapping]] = ..., step: _Optional[str] = ..., settings_json: _Optional[str] = ..., arrays: _Optional[_Iterable[_Union[NamedArray, _Mapping]]] = ..., weighted: _Optional[bool] = ..., noise_multiplier: _Optional[float] = ...) -> None: ...

class SignedPublicKeys(_message.Message):
    __slots__ = ("membership", "encryption_key", "masking_key", "signature")
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTION_KEY_FIELD_NUMBER: _ClassVar[int]
    MASKING_KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    membership: Membership
    encryption_key: bytes
    masking_key: bytes
    signature: bytes
    def __init__(self, membership: _Optional[_Union[Membership, _Mapping]] = ..., encryption_key: _Optional[bytes] = ..., masking_key: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class KeysRequest(_message.Message):
    __slots__ = ("query", "batch_key", "nonce", "labels")
    QUERY_FIELD_NUMBER: _ClassVar[int]
    BATCH_KEY_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    query: bytes
    batch_key: str
    nonce: bytes
    labels: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, query: _Optional[bytes] = ..., batch_key: _Optional[str] = ..., nonce: _Optional[bytes] = ..., labels: _Optional[_Iterable[str]] = ...) -> None: ...

class KeysResponse(_message.Message):
    __slots__ = ("public_keys", "missing_digests")
    PUBLIC_KEYS_FIELD_NUMBER: _ClassVar[int]
    MISSING_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    public_keys: SignedPublicKeys
    missing_digests: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, public_keys: _Optional[_Union[SignedPublicKeys, _Mapping]] = ..., missing_digests: _Optional[_Iterable[str]] = ...) -> None: ...

class SealingConfig(_message.Message):
    __slots__ = ("backbone_digest", "objects", "recipe_json", "private")
    BACKBONE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    RECIPE_JSON_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    backbone_digest: str
    objects: _containers.RepeatedScalarFieldContainer[str]
    recipe_json: str
    private: bool
    def __init__(self, backbone_digest: _Optional[str] = ..., objects: _Optional[_Iterable[str]] = ..., recipe_json: _Optional[str] = ..., private: _Optional[bool] = ...) -> None: ...

class OfferRequest(_message.Message):
    __slots__ = ("config", "dropped_batch_keys", "expected_roster_size")
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    DROPPED_BATCH_KEYS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_ROSTER_SIZE_FIELD_NUMBER: _ClassVar[int]
    config: bytes
    dropped_batch_keys: _containers.RepeatedScalarFieldContainer[str]
    expected_roster_size: int
    def __init__(self, config: _Optional[bytes] = ..., dropped_batch_keys: _Optional[_Iterable[str]] = ..., expected_roster_size: _Optional[int] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("public_keys", "dataset_tag", "missing_digests", "min_cohort_size")
    PUBLIC_KEYS_FIELD_NUMBER: _ClassVar[int]
    DATASET_TAG_FIELD_NUMBER: _ClassVar[int]
    MISSING_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    MIN_COHORT_SIZE_FIELD_NUMBER: _ClassVar[int]
    public_keys: SignedPublicKeys
    dataset_tag: bytes
    missing_digests: _containers.RepeatedScalarFieldContainer[str]
    min_cohort_size: int
    def __init__(self, public_keys: _Optional[_Union[SignedPublicKeys, _Mapping]] = ..., dataset_tag: _Optional[bytes] = ..., missing_digests: _Optional[_Iterable[str]] = ..., min_cohort_size: _Optional[int] = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("public_keys",)
    PUBLIC_KEYS_FIELD_NUMBER: _ClassVar[int]
    public_keys: _containers.RepeatedCompositeFieldContainer[SignedPublicKeys]
    def __init__(self, public_keys: _Optional[_Iterable[_Union[SignedPublicKeys, _Mapping]]] = ...) -> None: ...

class ShareMap(_message.Message):
    __slots__ = ("shares",)
    class SharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    SHARES_FIELD_NUMBER: _ClassVar[int]
    shares: _containers.ScalarMap[str, bytes]
    def __init__(self, shares: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("roster", "blobs", "count_shares", "defer_reply")
    class BlobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    COUNT_SHARES_FIELD_NUMBER: _ClassVar[int]
    DEFER_REPLY_FIELD_NUMBER: _ClassVar[int]
    roster: Roster
    blobs: _containers.ScalarMap[str, bytes]
    count_shares: ShareMap
    defer_reply: bool
    def __init__(self, roster: _Optional[_Union[Roster, _Mapping]] = ..., blobs: _Optional[_Mapping[str, bytes]] = ..., count_shares: _Optional[_Union[ShareMap, _Mapping]] = ..., defer_reply: _Optional[bool] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("words", "layout_json", "shares", "labels", "missing_digests")
    WORDS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_JSON_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    MISSING_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    words: bytes
    layout_json: str
    shares: ShareMap
    labels: _containers.RepeatedScalarFieldContainer[str]
    missing_digests: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, words: _Optional[bytes] = ..., layout_json: _Optional[str] = ..., shares: _Optional[_Union[ShareMap, _Mapping]] = ..., labels: _Optional[_Iterable[str]] = ..., missing_digests: _Optional[_Iterable[str]] = ...) -> None: ...

class Unmasking(_message.Message):
    __slots__ = ("released_blocks", "shares", "vote")
    RELEASED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    VOTE_FIELD_NUMBER: _ClassVar[int]
    released_blocks: _containers.RepeatedScalarFieldContainer[int]
    shares: ShareMap
    vote: Vote
    def __init__(self, released_blocks: _Optional[_Iterable[int]] = ..., shares: _Optional[_Union[ShareMap, _Mapping]] = ..., vote: _Optional[_Union[Vote, _Mapping]] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Vote(_message.Message):
    __slots__ = ("membership", "signature")
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    membership: Membership
    signature: bytes
    def __init__(self, membership: _Optional[_Union[Membership, _Mapping]] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("survivors", "votes")
    SURVIVORS_FIELD_NUMBER: _ClassVar[int]
    VOTES_FIELD_NUMBER: _ClassVar[int]
    survivors: _containers.RepeatedScalarFieldContainer[str]
    votes: _containers.RepeatedCompositeFieldContainer[Vote]
    def __init__(self, survivors: _Optional[_Iterable[str]] = ..., votes: _Optional[_Iterable[_Union[Vote, _Mapping]]] = ...) -> None: ...

class ClientState(_message.Message):
    __slots__ = ("next_phase", "request", "aggregation_id", "encryption_key", "masking_key", "public_keys", "roster_id", "names", "peer_masking_keys", "pairwise_keys", "masking_key_shares", "seed_shares", "own_shares", "context", "counter_count", "min_sample_counts", "labels", "admitted_groups", "has_revealed", "expected_roster_size")
    class PeerMaskingKeysEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    class PairwiseKeysEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    class MaskingKeySharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    class SeedSharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    NEXT_PHASE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    AGGREGATION_ID_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTION_KEY_FIELD_NUMBER: _ClassVar[int]
    MASKING_KEY_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_KEYS_FIELD_NUMBER: _ClassVar[int]
    ROSTER_ID_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    PEER_MASKING_KEYS_FIELD_NUMBER: _ClassVar[int]
    PAIRWISE_KEYS_FIELD_NUMBER: _ClassVar[int]
    MASKING_KEY_SHARES_FIELD_NUMBER: _ClassVar[int]
    SEED_SHARES_FIELD_NUMBER: _ClassVar[int]
    OWN_SHARES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    COUNTER_COUNT_FIELD_NUMBER: _ClassVar[int]
    MIN_SAMPLE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_GROUPS_FIELD_NUMBER: _ClassVar[int]
    HAS_REVEALED_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_ROSTER_SIZE_FIELD_NUMBER: _ClassVar[int]
    next_phase: str
    request: bytes
    aggregation_id: bytes
    encryption_key: bytes
    masking_key: bytes
    public_keys: SignedPublicKeys
    roster_id: bytes
    names: _containers.RepeatedScalarFieldContainer[str]
    peer_masking_keys: _containers.ScalarMap[str, bytes]
    pairwise_keys: _containers.ScalarMap[str, bytes]
    masking_key_shares: _containers.ScalarMap[str, bytes]
    seed_shares: _containers.ScalarMap[str, bytes]
    own_shares: bytes
    context: bytes
    counter_count: int
    min_sample_counts: _containers.RepeatedScalarFieldContainer[int]
    labels: _containers.RepeatedScalarFieldContainer[str]
    admitted_groups: _containers.RepeatedScalarFieldContainer[bool]
    has_revealed: bool
    expected_roster_size: int
    def __init__(self, next_phase: _Optional[str] = ..., request: _Optional[bytes] = ..., aggregation_id: _Optional[bytes] = ..., encryption_key: _Optional[bytes] = ..., masking_key: _Optional[bytes] = ..., public_keys: _Optional[_Union[SignedPublicKeys, _Mapping]] = ..., roster_id: _Optional[bytes] = ..., names: _Optional[_Iterable[str]] = ..., peer_masking_keys: _Optional[_Mapping[str, bytes]] = ..., pairwise_keys: _Optional[_Mapping[str, bytes]] = ..., masking_key_shares: _Optional[_Mapping[str, bytes]] = ..., seed_shares: _Optional[_Mapping[str, bytes]] = ..., own_shares: _Optional[bytes] = ..., context: _Optional[bytes] = ..., counter_count: _Optional[int] = ..., min_sample_counts: _Optional[_Iterable[int]] = ..., labels: _Optional[_Iterable[str]] = ..., admitted_groups: _Optional[_Iterable[bool]] = ..., has_revealed: _Optional[bool] = ..., expected_roster_size: _Optional[int] = ...) -> None: ...
