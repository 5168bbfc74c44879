"""How a run takes over from its earlier self, as its folder grows, moves or is reused."""

import math
import os
from collections.abc import Callable

from msgspec.structs import replace

from evalviz.core.text import listing
from evalviz.results.runs import Point, StoredRun, delete_run, read_runs, write_run
from evalviz.results.store import Store

MOST_SUPERSEDED = 200
# What a file holds now, or None if it is gone.
Hasher = Callable[[str], str | None]


def record_runs(
    store: Store, runs: list[StoredRun], hash_of: Hasher
) -> tuple[list[str], list[str]]:
    """Returns the ids that they are stored under, and warnings."""
    ids: list[str] = []
    warnings: list[str] = []
    if not runs:
        return ids, warnings
    with store.transaction():
        known = {old.id: old for old in read_runs(store)}
        own = {run.id for run in runs}
        others = {key: old for key, old in known.items() if key not in own}
        gone = {old.folder for old in others.values() if not os.path.exists(old.folder)}
        for run in runs:
            earlier = [
                old
                for old in others.values()
                if (old.folder in gone or old.folder == run.folder)
                and _continues(old, run, hash_of, moved=old.folder in gone)
            ]
            # Runs that the user named apart stay apart.
            named = sorted((old for old in earlier if old.named), key=lambda old: old.updated)
            earlier = [old for old in earlier if not old.named] + named[-1:]
            for old in [*filter(None, [known.get(run.id)]), *earlier]:
                others.pop(old.id, None)
                delete_run(store, old)
                if (old.scored and not run.scored) or not _trained_afresh(old, run, hash_of):
                    run = combine(store, _less_stale(old, run, hash_of), run)
                else:
                    warnings += [_replaced(old, run)] * old.scored
                run = _superseding(old, run)
            write_run(store, run)
            ids.append(run.id)
    return ids, warnings


def _continues(old: StoredRun, new: StoredRun, hash_of: Hasher, moved: bool) -> bool:
    """Whether `new` is `old` under another name, in a renamed folder, or with more files."""
    if (old.game, old.protocol) != (new.game, new.protocol):
        return False
    same_files = old.points[-1].checkpoint.sha256 in new.weights
    if any(old.stated.get(name, value) != value for name, value in new.stated.items()):
        return same_files and old.same_recipe(new) and not moved
    if moved:
        return same_files
    if old.pattern == new.pattern:
        related = bool(old.weights & new.weights) or not overwritten(old, new)
        return related and not _trained_afresh(old, new, hash_of)
    return same_files and old.files.keys() <= new.files.keys()


def overwritten(old: StoredRun, new: StoredRun) -> list[tuple[int | None, int | None]]:
    """The earlier and later step of each file that holds other weights than it did."""
    before = old.files
    return [
        (before[file].step, now.step)
        for file, now in new.files.items()
        if before.get(file, now).sha256 != now.sha256
    ]


def went_back(old: StoredRun, new: StoredRun) -> bool:
    return any(a is not None and b is not None and b <= a for a, b in overwritten(old, new))


def _trained_afresh(old: StoredRun, new: StoredRun, hash_of: Hasher) -> bool:
    """A run that goes on may rewrite `latest.pt` and delete early files, but it never goes back."""
    had, has = old.weights, new.weights
    first_new = min((step for step, c in new.numbered if c.sha256 not in had), default=math.inf)
    last_shared = max((step for step, c in new.numbered if c.sha256 in had), default=-1)
    return went_back(old, new) or any(
        hash_of(os.path.join(new.folder, old.file(c))) != c.sha256
        for step, c in old.numbered
        if c.sha256 not in has and step >= first_new and step > last_shared
    )


def _less_stale(old: StoredRun, new: StoredRun, hash_of: Hasher) -> StoredRun:
    """Without a number, a file that has changed or gone would pass for the final checkpoint."""

    def holds(point: Point) -> bool:
        c = point.checkpoint
        return (
            c.step is not None
            or c.sha256 in new.weights
            or hash_of(os.path.join(new.folder, old.file(c))) == c.sha256
        )

    film_of_study = old.scored and not new.scored
    return old if film_of_study else replace(old, points=tuple(filter(holds, old.points)))


def _replaced(old: StoredRun, new: StoredRun) -> str:
    had = old.weights
    left = [c.label for _, c in new.numbered if c.sha256 in had]
    return (
        f"{new.name}: its folder has been trained into afresh, so it replaces the earlier run in "
        "reports. To keep such runs, give each a --train-seed."
    ) + (f" Left from the earlier one, and still counted: {listing(left)}." if left else "")


def _superseding(old: StoredRun, new: StoredRun) -> StoredRun:
    lost = dict.fromkeys([*old.superseded, *new.superseded, *sorted(old.weights - new.weights)])
    return replace(new, superseded=tuple(lost)[-MOST_SUPERSEDED:])


def combine(store: Store, old: StoredRun, new: StoredRun) -> StoredRun:
    """Keep the names that the user gave, and the points of `old` that still hold."""
    if kept := {name: value for name, value in old.stated.items() if name not in new.stated}:
        trail = old.trail if "algorithm" in kept else new.trail
        new = replace(new, **kept, named=True, given=(*kept, *new.stated), trail=trail)
    if old.scored and not new.scored:  # a film may rename a study, but never changes its scores
        naming = ("name", "algorithm", "train_seed", "named", "given", "trail", "folder")
        return replace(old, **{field: getattr(new, field) for field in naming})
    if not old.same_recipe(new):
        return new

    def complete(point: Point) -> bool:
        return len(store.outcomes(point.setup, point.seed, point.episodes)) == point.episodes

    points = {(old.file(p.checkpoint), p.checkpoint.sha256): p for p in old.points}
    renumbered, fresh = False, []
    for point in new.points:
        now = point.checkpoint
        earlier = points.pop((new.file(now), now.sha256), point)
        renumbered |= (earlier.checkpoint.step, earlier.checkpoint.unit) != (now.step, now.unit)
        # More games are better than fewer, but a job may be killed before it has played them.
        if replace(earlier, checkpoint=now) != point and complete(earlier):
            more = earlier.episodes > point.episodes and not store.outdated(earlier.setup)
            better = more or not complete(point)
            point = replace(earlier, checkpoint=now) if better else point
        fresh.append(point)
    files = new.files
    rest = [
        p for (file, _), p in points.items() if p.checkpoint.step is not None or file not in files
    ]
    ordered = sorted([*([] if renumbered else rest), *fresh], key=lambda p: p.checkpoint.order)
    unchanged = {point.setup for point in ordered} == {point.setup for point in old.points}
    best = new.best or (old.best if unchanged else None)
    return replace(new, points=tuple(ordered), best=best)
