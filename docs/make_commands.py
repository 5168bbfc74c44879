"""Writes commands.md from the commands' own help. `make docs` runs it; a test holds them equal."""

from pathlib import Path

import click

from evalviz.cli import main


def commands(group, path="evalviz"):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def page():
    """An option that several commands share is described once."""
    usages, options = [], {}
    for path, command in commands(main):
        context = click.Context(command, info_name=path)
        usage = " ".join([path, *command.collect_usage_pieces(context)[1:]])
        usages.append(f"| `{usage}` | {' '.join(command.help.split())} |")
        for record in filter(None, (option.get_help_record(context) for option in command.params)):
            options.setdefault(record, []).append(path.removeprefix("evalviz "))
    groups = {}
    for record, users in options.items():
        flags, text = (part.replace("|", r"\|") for part in record)
        groups.setdefault(", ".join(users), []).append(f"| `{flags}` | {text} |")
    lines = [
        "# Commands",
        "",
        "Made from `--help` by `make docs`.",
        "",
        "| Command | Does |",
        "|---|---|",
        *usages,
    ]
    for users, rows in sorted(groups.items(), key=lambda group: -group[0].count(",")):
        lines += ["", f"## Options of {users}", "", "| Option | Meaning |", "|---|---|", *rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("commands.md").write_text(page())
