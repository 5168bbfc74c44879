"""`record`."""

from typing import Any

import click

from evalviz.cli.console import working
from evalviz.cli.data import TARGET, conclude, count
from evalviz.cli.options import GAME, SCORING, SOURCES, apply, given


@click.command()
@click.option(
    "--transitions", metavar="N", help="Exactly this many steps in all, in place of whole games."
)
@click.option("--q-values", is_flag=True, help="Keep each step's Q values too.")
@apply(SOURCES, TARGET, GAME, SCORING)
def record(
    sources: tuple[str, ...],
    transitions: str | None,
    q_values: bool,
    output: str,
    format: str | None,
    force: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Record what checkpoints, or `random`, see and do."""
    from evalviz.datasets.target import Target
    from evalviz.workflows.data import record

    with working() as progress:
        target = Target.checked(output, format, force)
        written = record(
            list(sources), target, count(transitions), q_values, given(options), progress
        )
    conclude(written, as_json)
