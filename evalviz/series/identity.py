"""The algorithm and training seed that a run's path suggests."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from evalviz.core.series import Series
from evalviz.games.catalogue import VECTOR_ACTIONS, atari_id
from evalviz.series.discover import PLAIN_FOLDERS

DEPTH = 5
_SEED = re.compile(
    r"(?i)seed[-_=]?([0-9]{1,10})|^(?:run|s|version)?[-_]?([0-9]{1,4})$|__([0-9]{1,10})__"
    r"|(?<=-v[0-9])_([0-9]{1,4})$"
)
_TIME = re.compile(
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[-_T ][0-9]{2}(?:[-_:][0-9]{2}){1,2})?"
    r"|[0-9]{6,}(?:[-_][0-9]{6})?|^[0-9]{2}-[0-9]{2}-[0-9]{2}$"
)
_ALGORITHM = re.compile(
    r"(?<![a-z])(?:qr-?dqn|d3qn|d?dqn|double|duel(?:ing)?|prioriti[sz]ed?|noisy"
    r"|rainbow|c51|iqn|cql|pqn|drq)(?![a-z])"
)


class Identity(NamedTuple):
    """`trail` is all that the path says besides game, seed and time.

    Two runs whose trails differ are not taken for seeds of one algorithm, whatever its name.
    """

    algorithm: str
    seed: str | None
    trail: tuple[str, ...]


def run_identity(series: Series) -> Identity:
    folders = Path(os.path.abspath(series.folder)).parts[1:][-DEPTH:]
    seeds = [match for part in (*folders, series.pattern) if (match := _SEED.search(part))]
    seed = str(int(next(filter(None, seeds[-1].groups())))) if seeds else None
    telling = [rest for part in folders if (rest := _residue(part))]
    named = [i for i, part in enumerate(telling) if _ALGORITHM.search(part.lower())]
    in_file = list(dict.fromkeys(_ALGORITHM.findall(series.pattern.lower())))
    parts = telling[named[-1] :] if named else in_file or telling[-1:]
    trail = (*telling, _residue(series.pattern.replace("*", "_")))
    return Identity("_".join(parts) or series.name, seed, trail)


def _residue(part: str) -> str:
    if part.lower() in PLAIN_FOLDERS:
        return ""
    tokens = re.findall(r"[^_\-\s/]+", _SEED.sub("_", _TIME.sub("", part)))
    vector = {name.lower() for name in VECTOR_ACTIONS}
    for length in range(min(len(tokens), 5), 0, -1):
        for i in range(len(tokens) - length + 1):
            span = "".join(tokens[i : i + length])
            if atari_id(span) or re.sub(r"v[0-9]$", "", span.lower()) in vector:
                return "_".join(tokens[:i] + tokens[i + length :])
    return "_".join(tokens)
