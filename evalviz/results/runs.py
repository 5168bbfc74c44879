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
    name: str
    algorithm: str
    train_seed: str | None
    folder: str
    pattern: str
    game: Game
    protocol: Protocol
    recipe: dict[str, Any]
    origins: dict[str, str]
    warnings: tuple[str, ...]
    points: tuple[Point, ...]
    best: Point | None = None
    updated: float

    @property
    def place(self) -> tuple[Any, ...]:
        return self.folder, self.pattern, self.game, self.protocol

    @property
    def id(self) -> str:
        text = msgspec.json.encode((self.place, self.algorithm, self.train_seed))
        return hashlib.sha256(text).hexdigest()[:24]


def read_runs(store: Store) -> list[StoredRun]:
    rows = store.query("SELECT body FROM runs")
    return sorted(
        (store.decode(body, StoredRun) for (body,) in rows), key=lambda run: (run.name, run.id)
    )


def record_runs(store: Store, runs: list[StoredRun]) -> None:
    """Each takes over from itself at an earlier time, or in a folder since renamed."""
    if not runs:
        return
    with store.transaction() as db:
        known = read_runs(store)
        moved = [old for old in known if not os.path.exists(old.folder)]
        places: dict[tuple[Any, ...], list[StoredRun]] = {}
        for old in known:
            places.setdefault(old.place, []).append(old)
        for run in runs:
            weights = {point.checkpoint.sha256 for point in run.points}
            renamed = [
                old
                for old in moved
                if old.place[2:] == run.place[2:] and old.points[-1].checkpoint.sha256 in weights
            ]
            for old in [*places.get(run.place, []), *renamed]:
                db.execute("DELETE FROM runs WHERE id = ?", (old.id,))
                run = combine(old, run)
            _write(store, run)


def _write(store: Store, run: StoredRun) -> None:
    store.query(
        "INSERT OR REPLACE INTO runs VALUES (?, ?)", run.id, msgspec.json.encode(run).decode()
    )


def combine(old: StoredRun, new: StoredRun) -> StoredRun:
    """Keep the points that only `old` has, unless they were scored under another recipe."""
    if msgspec.json.encode(old.recipe) != msgspec.json.encode(new.recipe):
        return new

    def spot(point: Point) -> tuple[str, int | None]:
        return os.path.basename(point.checkpoint.path), point.checkpoint.step

    points = {spot(point): point for point in old.points}
    for point in new.points:
        earlier = points.pop(spot(point), point)
        same = (earlier.setup, earlier.seed) == (point.setup, point.seed)
        points[spot(point)] = replace(
            point, episodes=max(point.episodes, earlier.episodes if same else 0)
        )
    ordered = sorted(
        points.values(), key=lambda p: (p.checkpoint.step is None, p.checkpoint.step or 0)
    )
    unchanged = {point.setup for point in ordered} == {point.setup for point in old.points}
    return replace(new, points=tuple(ordered), best=new.best or (old.best if unchanged else None))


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
        runs = {run.id: run for run in read_runs(target)}
        for run in read_runs(source):
            _write(target, combine(*sorted([runs.get(run.id, run), run], key=lambda r: r.updated)))
    return added


EXPORT_COLUMNS = (
    "run", "algorithm", "game", "train_seed", "path", "step", "unit", "agent_steps", "sha256",
    "protocol", "sticky", "max_noops", "epsilon", "max_frames", "fire", "setup",
    "seed", "episode", "score", "steps", "frames", "noops", "truncated", "stalled", "wrapped", "digest",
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
