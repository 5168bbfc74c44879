"""Joining stores, and exporting their episodes."""

import contextlib
import csv
import os
from pathlib import Path

import msgspec

from evalviz.core.errors import UsageError
from evalviz.core.files import atomic, check_writable
from evalviz.core.text import csv_cell
from evalviz.results.export import EXPORT_COLUMNS, episode_rows
from evalviz.results.merging import merge_into
from evalviz.results.store import Store


def merge(sources: list[str], target: str) -> int:
    """Returns how many games were new. If any source fails, the target gains nothing."""
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(Store(source, create=False)) for source in sources]
        path = Path(target) if os.path.exists(target) else stack.enter_context(atomic(Path(target)))
        joined = stack.enter_context(Store(path))
        with joined.transaction():
            return sum(
                merge_into(joined, store) for store in stores if not store.path.samefile(path)
            )


def export(store_path: str, output: Path) -> int:
    """Returns the number of rows."""
    if output.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"{output}: no such export format. Choose from .csv, .jsonl.")
    check_writable(output)
    count = 0
    with (
        Store(store_path, create=False) as store,
        atomic(output) as partial,
        open(partial, "w", encoding="utf-8", newline="") as file,
    ):
        table = csv.writer(file, lineterminator="\n") if output.suffix.lower() == ".csv" else None
        if table:
            table.writerow(EXPORT_COLUMNS)
        for row in episode_rows(store):
            count += 1
            if table:
                table.writerow(map(csv_cell, row))
            else:
                file.write(
                    msgspec.json.encode(dict(zip(EXPORT_COLUMNS, row, strict=True))).decode() + "\n"
                )
    return count
