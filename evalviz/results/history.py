"""How a run takes over from its earlier self, as its folder grows, moves or is reused."""

import math
import os
import re
from collections.abc import Callable

from msgspec.structs import replace

from evalviz.core.series import Checkpoint
from evalviz.core.text import listing
from evalviz.results.combining import combine
from evalviz.results.runs import StoredRun, delete_run, read_runs, write_run
from evalviz.results.store import Store
from evalviz.series.names import group_series

MOST_SUPERSEDED = 200
# What a file holds now, or None if it is gone.
Hasher = Callable[[str], str | None]


def record_runs(
    store: Store, runs: list[StoredRun], hash_of: Hasher
) -> tuple[list[StoredRun], list[str]]:
    """Returns them as they are stored, and warnings."""
    recorded: list[StoredRun] = []
    warnings: list[str] = []
    if not runs:
        return recorded, warnings
    with store.transaction():
        known = _known(store)
        own = {run.id for run in runs}
        others = {key: old for key, old in known.items() if key not in own}
        gone = {old.folder for old in others.values() if not os.path.exists(old.folder)}
        for run in runs:
            alike = [o for o in others.values() if (o.game, o.protocol) == (run.game, run.protocol)]
            for old in _step_folders(run, alike):
                delete_run(store, others.pop(old.id))
            near = [old for old in alike if old.folder in gone or old.folder == run.folder]
            itself = known.get(run.id)
            if not itself:
                run = _as_part(run, near, hash_of)
            else:  # a part of it that has since been given a name of its own stays apart
                near = [old for old in near if not old.named or old.pattern == run.pattern]
            for old in [*filter(None, [itself]), *_earlier(run, near, hash_of)]:
                others.pop(old.id, None)
                delete_run(store, old)
                run, said = _take_over(store, old, run, hash_of)
                warnings += said
            warnings += [
                f"{run.name}: starts from a file of {old.algorithm}, whose folder is gone, and "
                "counts as another run. If it is that run, give it the same --algorithm and "
                "--train-seed."
                for old in near
                if old.folder in gone and old.id in others
                if old.leads_to(run) and not _named_apart(old, run)
            ]
            write_run(store, run)
            recorded.append(run)
    return recorded, warnings


def _known(store: Store) -> dict[str, StoredRun]:
    """The stored runs by id. One whose folder is a link moves to where the link leads."""
    known = {run.id: run for run in read_runs(store)}
    for run in list(known.values()):
        real = replace(run, folder=os.path.realpath(run.folder))
        if os.path.isabs(run.folder) and real.id not in known and os.path.isdir(real.folder):
            delete_run(store, known.pop(run.id))
            write_run(store, known.setdefault(real.id, real))
    return known


def _step_folders(run: StoredRun, others: list[StoredRun]) -> list[StoredRun]:
    """`1000/model.pt` and `2000/model.pt` pass for seeds until later folders show them as steps."""
    return [
        old
        for old in others
        if "/" in run.pattern
        and os.path.dirname(old.folder) == run.folder
        and "train_seed" not in old.stated
        and old.weights <= run.weights
    ]


def _as_part(run: StoredRun, near: list[StoredRun], hash_of: Hasher) -> StoredRun:
    """`best.pt`, scored or filmed alone, still belongs to the run beside it."""

    def hosts(old: StoredRun) -> bool:
        beside = old.folder == run.folder and old.pattern != run.pattern
        renamed = any(getattr(old, name) != value for name, value in run.stated.items())
        if not beside or renamed or not old.same_recipe(run):
            return False
        paths = [os.path.join(run.folder, file) for file in old.files | run.files]
        one_series = len(paths) > len(run.files) and len(group_series(paths)) == 1
        return one_series and _remains(old, run, hash_of)

    found = [] if "*" in run.pattern else list(filter(hosts, near))
    if len({old.pattern for old in found}) != 1:
        return run
    fields = "name", "pattern", "last", "algorithm", "train_seed", "trail"
    return replace(run, **{field: getattr(found[0], field) for field in fields})


def _named_apart(old: StoredRun, new: StoredRun) -> bool:
    return any(old.stated.get(name, value) != value for name, value in new.stated.items())


def _earlier(run: StoredRun, near: list[StoredRun], hash_of: Hasher) -> list[StoredRun]:
    """Runs that the user named apart stay apart, so only the likeliest of them is continued."""
    found = [old for old in near if _continues(old, run, hash_of)]
    named = [old for old in found if old.named]
    named.sort(key=lambda old: (old.same_recipe(run), old.updated))
    return [old for old in found if not old.named] + named[-1:]


def _continues(old: StoredRun, new: StoredRun, hash_of: Hasher) -> bool:
    """Whether `new` is `old` under another name, in a renamed folder, or with more files."""
    moved = old.folder != new.folder
    if _named_apart(old, new):
        renamed = not moved and old.leads_to(new) and old.same_recipe(new)
        return renamed and not _trained_afresh(old, new, hash_of)
    if moved:
        if not old.leads_to(new):
            return False
        # A fine-tune starts from a copy of one file, and must not pass under its parent's name.
        inherits = old.stated.keys() - new.stated.keys() and new.weights - old.weights
        return not inherits or all(_on_disk(old, c, new, hash_of) for _, c in old.numbered)
    if old.pattern == new.pattern:
        related = bool(old.weights & new.weights) or not overwritten(old, new)
        part = not new.numbered and len(new.files) < len(old.files) and _remains(old, new, hash_of)
        return (related or part) and not _trained_afresh(old, new, hash_of)
    return old.files.keys() <= new.files.keys() and (old.leads_to(new) or not old.numbered)


def _take_over(
    store: Store, old: StoredRun, new: StoredRun, hash_of: Hasher
) -> tuple[StoredRun, list[str]]:
    if old.scored and not new.scored:
        return combine(store, old, new), []
    said = []
    if _trained_afresh(old, new, hash_of):
        had = old.weights
        left = [c.label for _, c in new.numbered if c.sha256 in had]
        said.append(
            "its folder has been trained into afresh, so it replaces the earlier run in reports. "
            "To keep such runs, give each a --train-seed."
            + (f" Left from the earlier one, and still counted: {listing(left)}." if left else "")
        )
    else:
        stale = _stale(old, new, hash_of)
        if not old.same_recipe(new):
            said.append(
                f"its scores replace those that {old.algorithm} had under another recipe. "
                "To report both, give each an --algorithm."
            )
        elif ends := [c.label for c in stale if c.step is not None]:
            said.append(f"its last checkpoints are gone, so reports drop them: {listing(ends)}.")
        held = tuple(point for point in old.points if point.checkpoint not in stale)
        new = combine(store, replace(old, points=held), new)
    lost = dict.fromkeys([*old.superseded, *new.superseded, *sorted(old.weights)])
    kept = new.weights
    new = replace(new, superseded=tuple(sha for sha in lost if sha not in kept)[-MOST_SUPERSEDED:])
    return new, [f"{new.name}: {text}" for text in said if old.scored]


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


def _on_disk(old: StoredRun, checkpoint: Checkpoint, new: StoredRun, hash_of: Hasher) -> bool:
    return hash_of(os.path.join(new.folder, old.file(checkpoint))) == checkpoint.sha256


def _remains(old: StoredRun, new: StoredRun, hash_of: Hasher) -> bool:
    return any(_on_disk(old, c, new, hash_of) for c in reversed(old.files.values()))


def _trained_afresh(old: StoredRun, new: StoredRun, hash_of: Hasher) -> bool:
    """A run that goes on may rewrite `latest.pt` and delete early files, but it never goes back."""
    had, has, files = old.weights, new.weights, new.files
    first_new = min((step for step, c in new.numbered if c.sha256 not in had), default=math.inf)
    last_shared = max((step for step, c in new.numbered if c.sha256 in had), default=-1)

    def contradicted(step: int, c: Checkpoint) -> bool:
        file = old.file(c)
        now = hash_of(os.path.join(new.folder, file))
        if step >= first_new and step > last_shared:
            return now != c.sha256
        rolling = c.said_final or c.kept_as_best or not re.search("[0-9]", file)
        return now not in (None, c.sha256) and not rolling and file not in files

    return went_back(old, new) or any(
        contradicted(step, c) for step, c in old.numbered if c.sha256 not in has
    )


def _stale(old: StoredRun, new: StoredRun, hash_of: Hasher) -> list[Checkpoint]:
    """Those that have changed or gone, and would pass for the end of the run as it is now."""
    has, checkpoints = new.weights, [point.checkpoint for point in old.points]
    there = {*new.files.values(), *(c for c in checkpoints if _on_disk(old, c, new, hash_of))}
    ends = [math.inf if c.step is None else c.step for c in there if not c.kept_as_best]
    end = max(ends) if ends and new.last in has | old.weights else math.inf
    gone = (c for c in checkpoints if c not in there and c.sha256 not in has)
    return [c for c in gone if c.step is None or c.step > end]
