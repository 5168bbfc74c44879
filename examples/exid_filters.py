"""The coverage gaps of EXID (github.com/sony/EXID), as `evalviz data filter` expressions.

python examples/exid_filters.py ENVIRONMENT KIND DATASET OUTPUT

KIND is `er` for expert data, `rep` for replay data or `ns` for noisy data.
"""

import subprocess
import sys

# Part of the environment's name, the kinds of data, and the steps kept.
FILTERS = (
    ("Mountain", ("rep", "ns"), "obs[0] > -0.8"),
    ("Lunar", ("rep", "ns"), "obs[4] > -0.04"),
    ("Cart", ("er",), "obs[3] > -0.1"),
    ("Cart", ("rep",), "obs[3] > -0.2 or obs[0] < -1"),
    ("Cart", ("ns",), "obs[3] > -0.1 or obs[0] > -1"),
    ("Lava", ("er", "rep", "ns"), "obs[68] != 0.2"),
    ("Dynamic", ("er", "rep", "ns"), "obs[68] != 0.2"),
)

if __name__ == "__main__":
    environment, kind, dataset, output = sys.argv[1:]
    tests = (test for name, kinds, test in FILTERS if name in environment and kind in kinds)
    command = ["data", "filter", dataset, "--steps", next(tests, "True"), "-o", output]
    sys.exit(subprocess.run([sys.executable, "-m", "evalviz", *command]).returncode)
