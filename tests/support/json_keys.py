"""Compare a command's `--json` output with `json_keys.json`, which was first taken from version 0.2.0.

The snapshot maps each command to the objects in its output, by path: `$` is the root, `[]` an array element and `*` any
value of an object whose keys are data, such as labels. Each object has one string of keys, or a list of
alternatives where options change them. To add a key to a command's output, add it to the snapshot too.
"""

import json
from pathlib import Path

JSON_KEYS = json.loads(Path(__file__).with_suffix(".json").read_text())


def assert_json_keys(arguments, stdout):
    """Assert that `stdout`, printed by `skymend *arguments`, has exactly the keys in the snapshot."""
    command = arguments[0] if arguments[0] in JSON_KEYS else " ".join(arguments[:2])
    for line in stdout.splitlines():
        _assert_keys(json.loads(line), "$", command)


def _assert_keys(value, path, command):
    if isinstance(value, list):
        for element in value:
            _assert_keys(element, f"{path}[]", command)
    elif isinstance(value, dict):
        assert path in JSON_KEYS[command], f"`{command} --json` prints an unrecorded object at {path}: {list(value)}"
        entry = JSON_KEYS[command][path]
        is_data_keyed = entry == "*"
        if not is_data_keyed:
            alternatives = [set(keys.split(", ")) for keys in ([entry] if isinstance(entry, str) else entry)]
            assert set(value) in alternatives, f"`{command} --json` at {path} differs in {set(value) ^ alternatives[0]}"
        for key, child in value.items():
            _assert_keys(child, f"{path}.{'*' if is_data_keyed else key}", command)
