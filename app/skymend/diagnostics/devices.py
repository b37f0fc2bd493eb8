"""Check that a camera delivers frames and an autopilot a position, using the code that `inspect` uses."""

import time
from contextlib import closing
from pathlib import Path

from skymend_client.sources.decoding import Video
from skymend_client.sources.frame import Rig
from skymend_client.sources.live.stream import Live, StreamSource, is_live_address, redact_address
from skymend_common.utils.errors import InputError, SetupError

_CAMERA_SAMPLE_DURATION_S = 1.0
_AUTOPILOT_TIMEOUT_S = 3.0


def check_camera(source: str) -> str:
    if is_live_address(source):
        stream = StreamSource(source, Live(duration_s=_CAMERA_SAMPLE_DURATION_S, port=None), Rig())
        samples = [(frame.size, frame.time_s or 0, stream.received_count) for frame in stream.frames]
        (width, height), last_time_s, last_count = samples[-1]
        frame_count = last_count - samples[0][2]
        rate = f"{frame_count / last_time_s:.0f} frames per second" if last_time_s else "under one frame per second"
        return f"{redact_address(source)} gives {width} x {height} px at {rate}"
    if not Path(source).is_file():
        raise InputError(
            f"{source} is not a file or a camera: give a video, camera:0, /dev/video0 or a stream's address",
            code="camera_not_found",
        )
    video = Video(Path(source))
    width, height = next(video.decode_frames())[1].size
    return f"{source} gives {width} x {height} px at {video.frame_rate:.0f} frames per second"


def check_autopilot(address: str) -> str:
    from skymend_client.sources.live.telemetry import PoseHistory
    from skymend_client.sources.live.vehicle import VehicleConnection

    poses = PoseHistory()
    with closing(VehicleConnection(address)) as vehicle:
        vehicle.add_listener(poses.handle_message)
        vehicle.start()
        deadline = time.monotonic() + _AUTOPILOT_TIMEOUT_S
        while time.monotonic() < deadline:
            if reading := poses.get_reading(time.monotonic()):
                return f"{address} has a GPS fix, {reading['height_m']:.0f} m above take-off"
            time.sleep(0.05)
    raise SetupError(
        f"{address} gave no position in {_AUTOPILOT_TIMEOUT_S:.0f} s: wait for a GPS fix outdoors, "
        "and check that the autopilot sends GLOBAL_POSITION_INT to that address",
        code="autopilot_no_position",
    )
