"""Two records of one run, made into one."""

from msgspec.structs import replace

from evalviz.results.runs import Point, StoredRun
from evalviz.results.store import Store


def combine(store: Store, old: StoredRun, new: StoredRun) -> StoredRun:
    """Keep the names that the user gave, and the points of `old` that `new` does not better."""
    if kept := {name: value for name, value in old.stated.items() if name not in new.stated}:
        trail = old.trail if "algorithm" in kept else new.trail
        new = replace(new, **kept, named=True, given=(*kept, *new.stated), trail=trail)
    if old.scored and not new.scored:  # a film may rename a study, but never changes its scores
        naming = ("name", "algorithm", "train_seed", "named", "given", "trail", "folder")
        return replace(old, **{field: getattr(new, field) for field in naming})
    if new.scored != old.scored or not old.same_recipe(new):
        return new
    points = _in_one_unit(_points(store, old, new), new)
    setups = {point.setup for point in points}
    # A winner stands while its rivals are the same, unless the new one had as many to beat.
    stands = old.best and setups == {point.setup for point in old.points} >= {old.best.setup}
    judge = old if stands and (not new.best or old.best_of > new.best_of) else new
    return replace(new, points=points, best=judge.best, best_of=judge.best_of)


def _points(store: Store, old: StoredRun, new: StoredRun) -> list[Point]:
    def complete(point: Point) -> bool:
        return len(store.outcomes(point.setup, point.seed, point.episodes)) == point.episodes

    before = {(old.file(p.checkpoint), p.checkpoint.sha256): p for p in old.points}
    renumbered, fresh = False, []
    for point in new.points:
        now = point.checkpoint
        earlier = before.pop((new.file(now), now.sha256), point)
        renumbered |= earlier.checkpoint.step != now.step
        # More games are better than fewer, but a job may be killed before it has played them.
        if replace(earlier, checkpoint=now) != point and complete(earlier):
            more = earlier.episodes > point.episodes and not store.outdated(earlier.setup)
            point = replace(earlier, checkpoint=now) if more or not complete(point) else point
        fresh.append(point)
    files = new.files
    rest = [
        p for (file, _), p in before.items() if p.checkpoint.step is not None or file not in files
    ]
    return sorted([*([] if renumbered else rest), *fresh], key=lambda p: p.checkpoint.order)


def _in_one_unit(points: list[Point], new: StoredRun) -> tuple[Point, ...]:
    """`--unit` may have been given to one command and not to the other."""
    numbered = [p.checkpoint for p in points if p.checkpoint.step is not None]
    if len({checkpoint.unit for checkpoint in numbered}) < 2:
        return tuple(points)
    unit = next(c.unit for c in (*(c for _, c in new.numbered), *numbered) if c.unit)
    skip = new.recipe["skip"] if new.game.atari else 1
    return tuple(replace(p, checkpoint=p.checkpoint.counted(unit, skip)) for p in points)
