"""A video's telemetry: its sidecar subtitles, its embedded subtitles, or DJI's data stream."""

from collections import defaultdict
from pathlib import Path

import av
import numpy as np

from skymend_client.flight_logs.dji_metadata import is_dji_metadata, parse_dji_metadata
from skymend_client.flight_logs.srt import parse_subtitles, read_srt
from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions, Track
from skymend_client.imaging.file_names import SUBTITLE_SUFFIXES, find_sidecar
from skymend_common.utils.errors import InputError


def read_video(path: Path, options: LogOptions) -> Track:
    """Read the first telemetry of the video at `path` that has a position."""
    sidecar_path = find_sidecar(path, *SUBTITLE_SUFFIXES)
    tracks = [read_srt(sidecar_path, options)] if sidecar_path else []
    if not any(map(_has_position, tracks)):
        tracks += _read_embedded_tracks(path, options)
    if not tracks:
        raise InputError(
            f"{path}: this video contains no telemetry. Pass the .SRT file recorded with it "
            "(switch on video subtitles in the camera's settings) or the flight's log",
            code="video_no_telemetry",
        )
    return next(filter(_has_position, tracks), tracks[0])


def _has_position(track: Track) -> bool:
    return bool(np.nan_to_num(track.lat).any())


def _read_embedded_tracks(path: Path, options: LogOptions) -> list[Track]:
    cues: list[str] = []
    data_packets: dict[int, list[tuple[float, bytes]]] = defaultdict(list)
    is_damaged = False
    try:
        with av.open(str(path.absolute())) as container:
            streams = [*container.streams.subtitles[:1], *container.streams.data]
            for stream in container.streams:
                if stream not in streams:
                    stream.discard = av.stream.Discard.all
            for packet in container.demux(*streams) if streams else ():
                if packet.stream is None or packet.pts is None or packet.time_base is None:
                    continue
                time_s = max(0.0, float(packet.pts * packet.time_base))
                content = bytes(packet)
                if packet.stream.type == "subtitle":
                    # MP4 prefixes the text with a two-byte length.
                    if text := content[2 if "mp4" in container.format.name else 0 :]:
                        timestamp = f"{time_s // 3600:.0f}:{time_s // 60 % 60:02.0f}:{time_s % 60:06.3f}"
                        cues.append(f"{timestamp} -->\n{text.decode(errors='replace')}\n")
                elif packet.stream.index in data_packets or is_dji_metadata(content):
                    data_packets[packet.stream.index].append((time_s, content))
    except av.FFmpegError:
        is_damaged = True
    tracks = [parse_subtitles(path, "\n".join(cues), options)] if cues else []
    tracks += [parse_dji_metadata(path, packets) for packets in data_packets.values()]
    return [track.noting(TRUNCATION_WARNING) if is_damaged and not track.notes else track for track in tracks]
