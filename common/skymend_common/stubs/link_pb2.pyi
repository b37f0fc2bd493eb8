from skymend_common.stubs import sums_pb2 as _sums_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Certificate(_message.Message):
    __slots__ = ("der",)
    DER_FIELD_NUMBER: _ClassVar[int]
    der: bytes
    def __init__(self, der: _Optional[bytes] = ...) -> None: ...

class ClientStatus(_message.Message):
    __slots__ = ("protocol_version", "state", "detail", "model_version", "dataset_tag")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    DATASET_TAG_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    state: str
    detail: str
    model_version: int
    dataset_tag: bytes
    def __init__(self, protocol_version: _Optional[int] = ..., state: _Optional[str] = ..., detail: _Optional[str] = ..., model_version: _Optional[int] = ..., dataset_tag: _Optional[bytes] = ...) -> None: ...

class ClientFrame(_message.Message):
    __slots__ = ("sequence_number", "status", "message")
    SEQUENCE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    sequence_number: int
    status: ClientStatus
    message: bytes
    def __init__(self, sequence_number: _Optional[int] = ..., status: _Optional[_Union[ClientStatus, _Mapping]] = ..., message: _Optional[bytes] = ...) -> None: ...

class ServerFrame(_message.Message):
    __slots__ = ("sequence_number", "message", "objects")
    SEQUENCE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    sequence_number: int
    message: bytes
    objects: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sequence_number: _Optional[int] = ..., message: _Optional[bytes] = ..., objects: _Optional[_Iterable[str]] = ...) -> None: ...

class Invitation(_message.Message):
    __slots__ = ("address", "link_authority", "enrolment_authority", "private_key", "link_certificate", "intermediate_certificate", "backbone_digest")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    LINK_AUTHORITY_FIELD_NUMBER: _ClassVar[int]
    ENROLMENT_AUTHORITY_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_KEY_FIELD_NUMBER: _ClassVar[int]
    LINK_CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    INTERMEDIATE_CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    BACKBONE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    address: str
    link_authority: bytes
    enrolment_authority: bytes
    private_key: bytes
    link_certificate: bytes
    intermediate_certificate: bytes
    backbone_digest: str
    def __init__(self, address: _Optional[str] = ..., link_authority: _Optional[bytes] = ..., enrolment_authority: _Optional[bytes] = ..., private_key: _Optional[bytes] = ..., link_certificate: _Optional[bytes] = ..., intermediate_certificate: _Optional[bytes] = ..., backbone_digest: _Optional[str] = ...) -> None: ...
