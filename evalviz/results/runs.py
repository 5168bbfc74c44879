"""The runs that a store knows, for reports, merging and export."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from evalviz.core.episode import Game, Setup
from evalviz.core.errors import EvalvizError
from evalviz.core.protocol import Protocol
from evalviz.core.series import Checkpoint
from evalviz.results.store import OUTCOME_COLUMNS, Store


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
            _write(store, run)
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


def _write(store: Store, run: StoredRun) -> None:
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


def merge_into(target: Store, source: Store) -> int:
    """Add what `source` holds, all or nothing, and return how many games were new."""
    added = 0
    with target.transaction() as db:
        for row in source.rows("episodes"):
            known = target.query(
                "SELECT score, digest FROM episodes WHERE setup = ? AND seed = ? AND idx = ?",
                *row[:3],
            )
            if known and known[0] != (row[3], row[10]):
                raise EvalvizError(
                    f"{source.path}: disagrees with {target.path} on a game that should repeat "
                    f"(scores {row[3]:g} and {known[0][0]:g}). Score one again with --fresh."
                )
            if not known:
                db.execute(f"INSERT INTO episodes VALUES ({','.join('?' * len(row))})", row)
                added += 1
        db.executemany("INSERT OR IGNORE INTO setups VALUES (?, ?)", source.rows("setups"))
        # What one machine knows of a path says nothing about that path on another.
        memos = (row for row in source.rows("memos") if row[0] != "hash")
        db.executemany("INSERT OR IGNORE INTO memos VALUES (?, ?, ?)", memos)
        # Shards may have read copies of one run, each in its own node's scratch folder.
        runs = read_runs(target)
        known_runs = {key: run for run in runs for key in (run.id, _essence(run))}
        for run in read_runs(source):
            other = known_runs.get(run.id) or known_runs.get(_essence(run), run)
            db.execute("DELETE FROM runs WHERE id = ?", (other.id,))
            _write(target, combine(*sorted([other, run], key=lambda one: one.updated)))
    return added


def _essence(run: StoredRun) -> tuple[Any, ...]:
    return run.algorithm, run.train_seed, run.points[-1].setup


EXPORT_COLUMNS = (
    "run", "algorithm", "game", "train_seed", "path", "step", "unit", "agent_steps", "sha256",
    "protocol", "sticky", "max_noops", "epsilon", "max_frames", "fire", "setup", "seed", "episode",
    "score", "steps", "frames", "noops", "truncated", "stalled", "wrapped", "digest",
)  # fmt: skip


def episode_rows(store: Store) -> Iterator[tuple[Any, ...]]:
    """Every scored game, once for each run that has its checkpoint, or with no run if none has."""
    owners: dict[str, list[tuple[StoredRun, Checkpoint]]] = {}
    for run in read_runs(store):
        for point in run.points:
            owners.setdefault(point.setup, []).append((run, point.checkpoint))
    for key in dict.fromkeys(
        [*owners, *(key for (key,) in store.query("SELECT key FROM setups ORDER BY key"))]
    ):
        for (body,) in store.query("SELECT body FROM setups WHERE key = ?", key):
            setup = store.decode(body, Setup)
            rules = setup.protocol.name, *msgspec.structs.astuple(setup.protocol), key
            games = store.query(
                f"SELECT {OUTCOME_COLUMNS} FROM episodes WHERE setup = ? ORDER BY seed, idx", key
            )
            labels: list[tuple[Any, ...]] = [
                (
                    r.name,
                    r.algorithm,
                    r.game.label,
                    r.train_seed,
                    c.path,
                    c.step,
                    c.unit,
                    c.agent_steps,
                )
                for r, c in owners.get(key, [])
            ] or [(None, None, setup.game.label, None, None, None, None, None)]
            for label in labels:
                for row in games:
                    yield (
                        *label,
                        setup.weights,
                        *rules,
                        *msgspec.structs.astuple(store.outcome(row)),
                    )
