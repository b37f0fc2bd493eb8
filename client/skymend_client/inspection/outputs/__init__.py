"""The files derived from an inspection: the report, the exports, the annotated video and the comparison."""
