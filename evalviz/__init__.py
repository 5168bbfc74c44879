"""Films and reward summaries from DQN-family checkpoints, without their model code.

`__all__` is the public API. Each name loads on first use, so that importing costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalviz.agents.saving import save_checkpoint
    from evalviz.core.errors import EvalvizError
    from evalviz.datasets.dataset import Dataset, open_dataset
    from evalviz.integrations.sb3 import TrajectoryCallback
    from evalviz.results.summary import Result
    from evalviz.workflows.evaluate import evaluate
    from evalviz.workflows.render import render

__version__ = "0.1.0"
__all__ = [
    "Dataset", "EvalvizError", "Result", "TrajectoryCallback", "evaluate", "open_dataset", "render",
    "save_checkpoint",
]  # fmt: skip
_HOMES = {
    "Dataset": "datasets.dataset",
    "EvalvizError": "core.errors",
    "Result": "results.summary",
    "TrajectoryCallback": "integrations.sb3",
    "evaluate": "workflows.evaluate",
    "open_dataset": "datasets.dataset",
    "render": "workflows.render",
    "save_checkpoint": "agents.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evalviz' has no attribute {name!r}")
    return getattr(importlib.import_module(f"evalviz.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
