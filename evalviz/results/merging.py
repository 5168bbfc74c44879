"""Joins one store to another."""

from typing import Any

from msgspec.structs import replace

from evalviz.core.errors import EvalvizError
from evalviz.results.history import combine, overwritten, went_back
from evalviz.results.runs import StoredRun, delete_run, read_runs, write_run
from evalviz.results.store import Store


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
            if run.id in known_runs and _rivals(known_runs[run.id], run):
                run = _set_apart(run)
            other = known_runs.get(run.id) or known_runs.get(_essence(run), run)
            old, new = sorted([other, run], key=lambda one: one.updated)
            delete_run(target, other)
            write_run(target, new if _supersedes(new, old) else combine(target, old, new))
    return added


def _supersedes(new: StoredRun, old: StoredRun) -> bool:
    return not old.weights.isdisjoint(new.superseded)


def _rivals(first: StoredRun, second: StoredRun) -> bool:
    """Whether two runs at one path are two trainings, as in containers on different nodes."""
    old, new = sorted([first, second], key=lambda run: run.updated)
    if _supersedes(new, old):
        return False
    if old.weights & new.weights:
        return went_back(old, new)
    spans = [[step for step, _ in run.numbered] or [0] for run in (old, new)]
    return bool(overwritten(old, new)) or max(map(min, spans)) <= min(map(max, spans))


def _set_apart(run: StoredRun) -> StoredRun:
    mark = run.points[-1].checkpoint.sha256[:8]
    doubt = "another store has other weights at the same path, so they count as two runs."
    return replace(
        run,
        name=f"{run.name}_{mark}",
        pattern=f"{run.pattern} ({mark})",
        warnings=(*run.warnings, doubt),
    )


def _essence(run: StoredRun) -> tuple[Any, ...]:
    return run.algorithm, run.train_seed, run.points[-1].setup
