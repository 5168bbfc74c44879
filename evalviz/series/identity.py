"""The algorithm and training seed that a run's path suggests."""

import os
import re
from pathlib import Path

from evalviz.core.series import Series
from evalviz.games.catalogue import VECTOR_ACTIONS, atari_id
from evalviz.series.discover import PLAIN_FOLDERS

DEPTH = 4
_SEED = re.compile(r"(?i)seed[-_=]?([0-9]{1,10})|^(?:run|s)?[-_]?([0-9]{1,4})$|__([0-9]{1,10})__")
_NOISE = re.compile(r"[0-9]{6,}(?:[-_][0-9]{6})?|(?<=-v[0-9])_[0-9]+$")
_ALGORITHM = re.compile(
    r"(?<![a-z])(?:qr-?dqn|d3qn|d?dqn|double|duel(?:ing)?|prioriti[sz]ed?|noisy"
    r"|rainbow|c51|iqn|cql|pqn|drq)(?![a-z])"
)


def run_identity(series: Series) -> tuple[str, str | None]:
    """Whatever the path says besides game and seed stays in the algorithm's name.

    Otherwise `dqn_lr1` and `dqn_lr2` would be pooled as two seeds of one algorithm.
    """
    folders = Path(os.path.abspath(series.folder)).parts[1:][-DEPTH:]
    seeds = [match for part in (*folders, series.pattern) if (match := _SEED.search(part))]
    seed = str(int(next(filter(None, seeds[-1].groups())))) if seeds else None
    telling = [rest for part in folders if (rest := _without_game_or_seed(part))]
    named = [i for i, part in enumerate(telling) if _ALGORITHM.search(part.lower())]
    in_file = list(dict.fromkeys(_ALGORITHM.findall(series.pattern.lower())))
    parts = telling[named[-1] :] if named else in_file or telling[-1:]
    return "_".join(parts) or series.name, seed


def _without_game_or_seed(folder: str) -> str:
    if folder.lower() in PLAIN_FOLDERS:
        return ""
    tokens = re.findall(r"[^_\-\s]+", _SEED.sub("_", _NOISE.sub("", folder)))
    for length in range(min(len(tokens), 5), 0, -1):
        for i in range(len(tokens) - length + 1):
            span = "".join(tokens[i : i + length])
            if atari_id(span) or re.sub(r"v[0-9]$", "", span.lower()) in map(
                str.lower, VECTOR_ACTIONS
            ):
                return "_".join(tokens[:i] + tokens[i + length :])
    return "_".join(tokens)
