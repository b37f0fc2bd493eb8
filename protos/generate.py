"""Regenerate the committed stubs: `python protos/generate.py [NAME...]`. The default is every .proto file."""

import sys
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

PROTO_DIRECTORY = Path(__file__).resolve().parent
PACKAGE = "skymend_common/stubs"


def generate_stubs(proto_path: Path, output_directory: Path) -> int:
    """Compile `proto_path` into `output_directory`, and return protoc's exit status."""
    generators = ["python", "pyi", *(["grpc_python"] if "\nservice " in proto_path.read_text() else [])]
    includes = [f"-I{PACKAGE}={PROTO_DIRECTORY}", f"-I{files('grpc_tools') / '_proto'}"]
    outputs = [f"--{generator}_out={output_directory}" for generator in generators]
    return protoc.main(["protoc", *includes, *outputs, f"{PACKAGE}/{proto_path.name}"])


if __name__ == "__main__":
    paths = [PROTO_DIRECTORY / f"{name}.proto" for name in sys.argv[1:]] or sorted(PROTO_DIRECTORY.glob("*.proto"))
    sys.exit(max(generate_stubs(path, PROTO_DIRECTORY.parent / "common") for path in paths))
