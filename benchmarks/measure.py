"""Times whole processes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent


class Run(NamedTuple):
    seconds: float
    megabytes: float  # the peak of its largest process
    output: str


def timed(*command, python=sys.executable):
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            [python, *map(str, command)], stdout=subprocess.PIPE, stderr=errors, text=True
        )
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            errors.seek(0)
            raise RuntimeError(f"{command} failed:\n{errors.read()[-2000:]}")
    return Run(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), output)


def evalviz(*arguments, empty_store=True):
    if empty_store:
        Path("evalviz.sqlite").unlink(missing_ok=True)
    return timed("-m", "evalviz", *arguments)


def peer(*arguments, python=sys.executable):
    """The number that the peer prints, and its run."""
    run = timed(HERE / "peers.py", *arguments, python=python)
    return float(run.output.split()[-1]), run


def median(measure, repeats=3):
    return sorted(measure() for _ in range(repeats))[repeats // 2]


def row(work, ours, theirs="", ratio=""):
    print(f"| {work} | {ours} | {theirs} | {ratio} |", flush=True)
