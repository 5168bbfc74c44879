"""The runs that a store knows, and how each takes over from its earlier self."""

import hashlib
import os
from typing import Any

import msgspec
from msgspec.structs import replace

from evalviz.core.episode import Game
from evalviz.core.protocol import Protocol
from evalviz.core.series import Checkpoint
from evalviz.results.store import Store


class Point(msgspec.Struct, frozen=True):
    """A checkpoint, and the games that score it: the first `episodes` of `seed` under `setup`."""

    checkpoint: Checkpoint
    setup: str
    seed: int
    episodes: int


class StoredRun(msgspec.Struct, frozen=True, kw_only=True):
    """`named` says that the user gave its algorithm or seed; if not the first, `trail` is what its
    path says. `scored` says that `eval` or `batch` made it, rather than a film in passing."""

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
    updated: float

    @property
    def id(self) -> str:
        parts = self.folder, self.pattern, self.game, self.protocol, self.algorithm, self.train_seed
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:24]

    @property
    def weights(self) -> set[str]:
        return {point.checkpoint.sha256 for point in self.points}


def read_runs(store: Store) -> list[StoredRun]:
    rows = store.query("SELECT body FROM runs")
    return sorted(
        (store.decode(body, StoredRun) for (body,) in rows), key=lambda run: (run.name, run.id)
    )


def record_runs(store: Store, runs: list[StoredRun]) -> list[str]:
    """Each takes over from itself at an earlier time. Returns their ids."""
    if not runs:
        return []
    ids, own = [], {run.id for run in runs}
    with store.transaction() as db:
        known = {old.id: old for old in read_runs(store)}
        others = [
            (old, not os.path.exists(old.folder)) for key, old in known.items() if key not in own
        ]
        for run in runs:
            earlier = [
                old
                for old, gone in others
                if (gone or old.folder == run.folder) and _continues(old, run, gone)
            ]
            others = [pair for pair in others if pair[0] not in earlier] if earlier else others
            for old in [*filter(None, [known.get(run.id)]), *earlier]:
                db.execute("DELETE FROM runs WHERE id = ?", (old.id,))
                run = combine(old, run)
            write_run(store, run)
            ids.append(run.id)
    return ids


def _continues(old: StoredRun, new: StoredRun, moved: bool) -> bool:
    """Whether `new` is `old` under another name, in a renamed folder, or with more files."""
    if (old.game, old.protocol) != (new.game, new.protocol):
        return False
    same_files = old.points[-1].checkpoint.sha256 in new.weights
    if (
        old.named
        and new.named
        and (old.algorithm, old.train_seed) != (new.algorithm, new.train_seed)
    ):
        return same_files and _same_recipe(old, new) and not moved
    if moved:
        return same_files
    names = [{os.path.basename(p.checkpoint.path) for p in run.points} for run in (old, new)]
    return old.pattern == new.pattern or (same_files and names[0] <= names[1])


def _same_recipe(first: StoredRun, second: StoredRun) -> bool:
    return msgspec.json.encode(first.recipe) == msgspec.json.encode(second.recipe)


def write_run(store: Store, run: StoredRun) -> None:
    store.query(
        "INSERT OR REPLACE INTO runs VALUES (?, ?)", run.id, msgspec.json.encode(run).decode()
    )


def combine(old: StoredRun, new: StoredRun) -> StoredRun:
    """Keep the names that the user gave, and the points of `old` that still hold."""
    if old.named and not new.named:
        new = replace(
            new, algorithm=old.algorithm, train_seed=old.train_seed, named=True, trail=old.trail
        )
    if not _same_recipe(old, new):  # trying a recipe out on a film must not alter a study
        return old if old.scored and not new.scored else new

    def spot(point: Point) -> tuple[str, int | None]:
        return os.path.basename(point.checkpoint.path), point.checkpoint.step

    points = {spot(point): point for point in old.points}
    for point in new.points:
        earlier = points.pop(spot(point), point)
        if (
            earlier.checkpoint.sha256 != point.checkpoint.sha256
            and point.checkpoint.step is not None
        ):
            return new  # the folder has been trained into afresh
        if earlier.setup == point.setup and earlier.episodes > point.episodes:
            point = replace(earlier, checkpoint=point.checkpoint)
        points[spot(point)] = point
    ordered = sorted(
        points.values(), key=lambda p: (p.checkpoint.step is None, p.checkpoint.step or 0)
    )
    unchanged = {point.setup for point in ordered} == {point.setup for point in old.points}
    best = new.best or (old.best if unchanged else None)
    return replace(new, points=tuple(ordered), best=best, scored=old.scored or new.scored)
