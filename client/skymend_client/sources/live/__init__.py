"""Live sources: video streams, MAVLink telemetry and the real-time replay of a recording."""
