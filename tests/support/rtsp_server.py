"""Serve an H.264 file over RTSP on loopback: `/usr/bin/python3 rtsp_server.py FILE PORT`.

It needs Debian's python3-gi and gir1.2-gst-rtsp-server-1.0. It prints its port, and then "playing" at each start.
"""

import sys

import gi

gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")

if __name__ == "__main__":
    from gi.repository import GLib, Gst, GstRtspServer

    Gst.init(None)
    factory = GstRtspServer.RTSPMediaFactory()
    factory.set_launch(
        f'( filesrc location="{sys.argv[1]}" ! qtdemux ! h264parse ! rtph264pay name=pay0 config-interval=-1 )'
    )
    server = GstRtspServer.RTSPServer(address="127.0.0.1", service=sys.argv[2])
    server.get_mount_points().add_factory("/camera", factory)
    server.connect(
        "client-connected", lambda _, client: client.connect("play-request", lambda *_: print("playing", flush=True))
    )
    server.attach(None)
    print(server.get_bound_port(), flush=True)
    GLib.MainLoop().run()
