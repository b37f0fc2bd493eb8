"""Uses of a finished map: registration, rendering, the 3D view and clearance checks. None needs the `map` extra."""
