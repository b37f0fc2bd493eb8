"""What a new user runs first."""

from benchmarks.suite.cases import Call, Command, Page, Python

CASES = [
    Command("--help"),
    Python("-c 'import skymend'", name="`import skymend`"),
    Python("-c 'from skymend import *'", name="`from skymend import *`: every function, record and error"),
    Command("demo --out $out", output_name="demo"),
    Call("skymend.demo($out)"),
    Page("$demo/report.html", ".urgent img", name="Page: demo report"),
]
