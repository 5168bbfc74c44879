"""Opens each file of a series once, and remembers what it holds by its hash."""

import hashlib
import os
import time
from typing import Any

import msgspec
from msgspec.structs import replace

from evalviz.agents.facts import FACTS_VERSION, Facts
from evalviz.core.code import UserCode
from evalviz.core.errors import BadFile, NoNetwork, one_line
from evalviz.core.recipe import Recipe
from evalviz.core.series import Checkpoint, Series
from evalviz.evaluation.context import Context
from evalviz.series.containers import file_hash, read_bytes

# A file written within this long could be written again without its times changing.
SETTLE_NANOSECONDS = 10**8
Known = dict[str, Facts]


def memo_key(*parts: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def survey(
    context: Context, series: Series, recipe: Recipe, code: UserCode
) -> tuple[list[Series], Known]:
    """The series' sound files, split where they hold different networks, and their facts."""
    known: Known = {}
    alike: dict[str, list[Checkpoint]] = {}  # by the hash of the first of them
    reading = memo_key(FACTS_VERSION, recipe, code.digest)
    for checkpoint in series.checkpoints:
        path = checkpoint.path
        try:
            sha = _hash(context, path)
            facts = known.get(sha) or context.store.recall("facts", sha + reading, Facts)
            if facts is None:
                from evalviz.agents.loading import examine

                data = read_bytes(path)
                sha, facts = hashlib.sha256(data).hexdigest(), examine(data, recipe, code)
                context.store.remember("facts", sha + reading, facts)
            known[sha] = facts
            first = next((first for first in alike if known[first].same_network(facts)), sha)
            alike.setdefault(first, []).append(replace(checkpoint, sha256=sha))
        except NoNetwork as error:
            context.strays[path] = str(error)
        except BadFile as error:
            context.fail(path, error)
        context.progress.advance()
    parts = [replace(series, checkpoints=tuple(group)) for group in alike.values()]
    if len(parts) > 1:
        context.warnings.append(
            f"{series.name}: its files hold {len(parts)} different networks, "
            "scored as separate runs."
        )
        parts = [
            replace(part, name=f"{part.name}_{i}", pattern=f"{part.pattern} ({i})")
            for i, part in enumerate(parts, 1)
        ]
    return parts, known


def current_hash(context: Context, path: str) -> str | None:
    try:
        return _hash(context, path)
    except BadFile:
        return None


def _hash(context: Context, path: str) -> str:
    try:
        path.encode()
        status = os.stat(path)
    except UnicodeEncodeError as error:
        raise BadFile("has a name that is not UTF-8. Rename it.") from error
    except OSError as error:
        raise BadFile(f"cannot be read ({one_line(error)}). Check its path and rights.") from error
    # The change time catches a copy that keeps the old size and modification time.
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    key = os.path.abspath(path)
    seen = context.store.recall("hash", key, tuple[str, str])
    if seen and seen[0] == stamp:
        return seen[1]
    settled = abs(time.time_ns() - status.st_ctime_ns) > SETTLE_NANOSECONDS
    sha = file_hash(path)
    if settled:
        context.store.remember("hash", key, (stamp, sha))
    return sha
