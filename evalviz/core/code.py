"""The user's own Python, named by `--model` or `--observe`. Nothing else is ever run."""

import functools
import hashlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from evalviz.core.errors import EvalvizError, UsageError, one_line
from evalviz.core.files import read_text

SOURCE_LIMIT = 1_000_000


class Function(msgspec.Struct, frozen=True):
    """A function with its file's text, so that it travels to workers on other machines."""

    path: str
    name: str
    source: str
    digest: str

    @classmethod
    def read(cls, reference: str) -> "Function":
        file, _, name = reference.rpartition(":")
        if not file or not name.isidentifier():
            raise UsageError(f"{reference}: write FILE.py:FUNCTION, such as model.py:build.")
        path = Path(file).absolute()
        source = read_text(path, SOURCE_LIMIT)
        # It may import its neighbours, so a change to any of them must not reuse old scores.
        digest = hashlib.sha256(f"{name}\n{source}".encode())
        for neighbour in sorted(path.parent.glob("*.py")):
            digest.update(neighbour.read_bytes())
        return cls(str(path), name, source, digest.hexdigest())

    def __call__(self, *arguments: Any) -> Any:
        try:
            return _load(self)(*arguments)
        except Exception as error:
            raise EvalvizError(
                f"{self.path}:{self.name} failed with {type(error).__name__}: {one_line(error)}. "
                "docs/checkpoints.md says what it must take and return."
            ) from error


class UserCode(msgspec.Struct, frozen=True):
    model: Function | None = None
    observe: Function | None = None

    @property
    def digest(self) -> str:
        return "+".join(part.digest for part in (self.model, self.observe) if part)


NO_CODE = UserCode()


@functools.cache
def _load(function: Function) -> Callable[..., Any]:
    module = types.ModuleType(f"evalviz_user_{function.digest[:12]}")
    module.__file__ = function.path
    sys.modules[module.__name__] = module
    sys.path.append(str(Path(function.path).parent))
    exec(compile(function.source, function.path, "exec"), module.__dict__)
    loaded: Callable[..., Any] = getattr(module, function.name)
    return loaded
