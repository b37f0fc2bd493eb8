"""From frames to detections, and from detections to defect tracks."""
