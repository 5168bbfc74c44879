"""The runs that a store knows, and how each takes over from its earlier self."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from evalviz.core.episode import Game
from evalviz.core.protocol import Protocol
from evalviz.core.series import Checkpoint
from evalviz.results.store import Store

NAMES = ("algorithm", "train_seed")


class Point(msgspec.Struct, frozen=True):
    """A checkpoint, and the games that score it: the first `episodes` of `seed` under `setup`."""

    checkpoint: Checkpoint
    setup: str
    seed: int
    episodes: int


class StoredRun(msgspec.Struct, frozen=True, kw_only=True):
    """`given` lists which of `NAMES` the user gave; early stores have only `named`, for either.

    `trail` is what its path says, if its algorithm came from there. `scored` says that `eval` or
    `batch` made it, rather than a film in passing. `code` is the hash of the user's own.
    """

    name: str
    algorithm: str
    train_seed: str | None
    named: bool
    trail: tuple[str, ...]
    folder: str
    pattern: str
    game: Game
    protocol: Protocol
    recipe: dict[str, Any]
    origins: dict[str, str]
    warnings: tuple[str, ...]
    points: tuple[Point, ...]
    best: Point | None = None
    scored: bool = False
    given: tuple[str, ...] = ()
    code: str = ""
    updated: float

    @property
    def id(self) -> str:
        parts = self.folder, self.pattern, self.game, self.protocol, self.algorithm, self.train_seed
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:24]

    @property
    def stated(self) -> dict[str, Any]:
        """The names that the user gave."""
        return {name: getattr(self, name) for name in self.given or (NAMES if self.named else ())}

    @property
    def numbered(self) -> list[tuple[int, Checkpoint]]:
        return [(c.step, c) for p in self.points if (c := p.checkpoint).step is not None]

    @property
    def weights(self) -> set[str]:
        return {point.checkpoint.sha256 for point in self.points}


def read_runs(store: Store) -> list[StoredRun]:
    rows = store.query("SELECT body FROM runs")
    return sorted(
        (store.decode(body, StoredRun) for (body,) in rows), key=lambda run: (run.name, run.id)
    )


def record_runs(store: Store, runs: list[StoredRun]) -> tuple[list[str], list[str]]:
    """Each takes over from itself at an earlier time. Returns their ids, and warnings."""
    ids: list[str] = []
    warnings: list[str] = []
    if not runs:
        return ids, warnings
    with store.transaction() as db:
        known = {old.id: old for old in read_runs(store)}
        own = {run.id for run in runs}
        others = {key: old for key, old in known.items() if key not in own}
        gone = {old.folder for old in others.values() if not os.path.exists(old.folder)}
        for run in runs:
            earlier = [
                old
                for old in others.values()
                if (old.folder in gone or old.folder == run.folder)
                and _continues(old, run, old.folder in gone)
            ]
            # Runs that the user named apart stay apart.
            named = sorted((old for old in earlier if old.named), key=lambda old: old.updated)
            earlier = [old for old in earlier if not old.named] + named[-1:]
            for old in [*filter(None, [known.get(run.id)]), *earlier]:
                others.pop(old.id, None)
                db.execute("DELETE FROM runs WHERE id = ?", (old.id,))
                if not _trained_afresh(old, run):
                    run = combine(old, run)
                elif old.scored and not run.scored:
                    run = old
                elif old.scored:
                    warnings.append(
                        f"{run.name}: its folder has been trained into afresh, so it replaces the "
                        "earlier run in reports. To keep such runs, give each a --train-seed."
                    )
            write_run(store, run)
            ids.append(run.id)
    return ids, warnings


def _continues(old: StoredRun, new: StoredRun, moved: bool) -> bool:
    """Whether `new` is `old` under another name, in a renamed folder, or with more files."""
    if (old.game, old.protocol) != (new.game, new.protocol):
        return False
    same_files = old.points[-1].checkpoint.sha256 in new.weights
    if any(old.stated.get(name, value) != value for name, value in new.stated.items()):
        return same_files and _same_recipe(old, new) and not moved
    if moved:
        return same_files
    if old.pattern == new.pattern:
        related = bool(old.weights & new.weights) or not overwritten(old, new)
        return related and not _trained_afresh(old, new)
    names = [{os.path.basename(p.checkpoint.path) for p in run.points} for run in (old, new)]
    return same_files and names[0] <= names[1]


def _spot(point: Point) -> tuple[str, int | None]:
    return os.path.basename(point.checkpoint.path), point.checkpoint.step


def overwritten(old: StoredRun, new: StoredRun) -> list[Checkpoint]:
    """The files of `new` that hold other weights than they did in `old`."""
    before = {_spot(point): point.checkpoint.sha256 for point in old.points}
    return [
        p.checkpoint
        for p in new.points
        if before.get(_spot(p), p.checkpoint.sha256) != p.checkpoint.sha256
    ]


def _trained_afresh(old: StoredRun, new: StoredRun) -> bool:
    """A run that goes on may rewrite `latest.pt` and delete early files, but it never goes back."""
    if any(checkpoint.step is not None for checkpoint in overwritten(old, new)):
        return True
    had, has = old.weights, new.weights
    first = min((step for step, c in new.numbered if c.sha256 not in had), default=math.inf)
    shared = max((step for step, c in new.numbered if c.sha256 in had), default=-1)
    return any(
        not any(Path(new.folder, *Path(c.path).parts[-depth:]).is_file() for depth in (1, 2))
        for step, c in old.numbered
        if c.sha256 not in has and step >= first and step > shared
    )


def _same_recipe(first: StoredRun, second: StoredRun) -> bool:
    return len({msgspec.json.encode((run.recipe, run.code)) for run in (first, second)}) == 1


def write_run(store: Store, run: StoredRun) -> None:
    store.query(
        "INSERT OR REPLACE INTO runs VALUES (?, ?)", run.id, msgspec.json.encode(run).decode()
    )


def combine(old: StoredRun, new: StoredRun) -> StoredRun:
    """Keep the names that the user gave, and the points of `old` that still hold."""
    if kept := {name: value for name, value in old.stated.items() if name not in new.stated}:
        trail = old.trail if "algorithm" in kept else new.trail
        new = replace(new, **kept, named=True, given=(*kept, *new.stated), trail=trail)
    if not _same_recipe(old, new):  # trying a recipe out on a film must not alter a study
        return old if old.scored and not new.scored else new
    points = {_spot(point): point for point in old.points}
    for point in new.points:
        earlier = points.pop(_spot(point), point)
        if earlier.setup == point.setup and earlier.episodes > point.episodes:
            point = replace(earlier, checkpoint=point.checkpoint)
        points[_spot(point)] = point
    ordered = sorted(
        points.values(), key=lambda p: (p.checkpoint.step is None, p.checkpoint.step or 0)
    )
    unchanged = {point.setup for point in ordered} == {point.setup for point in old.points}
    best = new.best or (old.best if unchanged else None)
    return replace(new, points=tuple(ordered), best=best, scored=old.scored or new.scored)
