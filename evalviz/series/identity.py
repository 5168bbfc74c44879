"""The name, algorithm and training seed that a run's path suggests."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from evalviz.core.series import Series
from evalviz.games.catalogue import VECTOR_ACTIONS, atari_id

DEPTH = 5
PLAIN_FOLDERS = frozenset((
    "model", "models", "checkpoint", "checkpoints", "ckpt", "ckpts", "weights", "saved_models",
    "saves", "save", "saved", "eval", "logs", "lightning_logs", "output", "outputs",
))  # fmt: skip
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


def name_series(found: list[Series]) -> list[Series]:
    """Name each after its folder, with as much of the path as it takes to tell them apart."""
    crowded = Counter(series.folder for series in found)
    trails = []
    for series in found:
        trail = list(Path(os.path.abspath(series.folder)).parts[1:])
        while len(trail) > 1 and trail[-1].lower() in PLAIN_FOLDERS:
            trail.pop()
        if crowded[series.folder] > 1 or not trail:
            trail.append(re.sub(r"[-_=/ ]*\*", "", series.pattern).strip("-_/ ") or "run")
        trails.append(trail)
    depth = 1
    while depth < max(map(len, trails), default=0):
        if len({tuple(t[-depth:]) for t in trails}) == len({tuple(t) for t in trails}):
            break
        depth += 1
    named, taken = [], Counter[str]()
    for series, trail in zip(found, trails, strict=True):
        # A folder such as `seed1` or `0` says too little alone.
        vague = re.fullmatch(r"(?i)(seed|run|s)?[-_=]?[0-9]+", trail[-1])
        name = "_".join(trail[-max(depth, 2 if vague else 1) :])
        taken[name.lower()] += 1
        count = taken[name.lower()]
        named.append(replace(series, name=name if count == 1 else f"{name}_{count}"))
    return named
