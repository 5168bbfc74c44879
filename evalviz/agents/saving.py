"""Checkpoints that describe themselves."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalviz.agents.facts import ACTIVATIONS, SAVED_FORMAT
from evalviz.core.errors import UsageError
from evalviz.core.files import atomic
from evalviz.core.recipe import check_fields, read_recipe
from evalviz.core.series import UNITS
from evalviz.games.catalogue import resolve


def save_checkpoint(
    model: Any,
    folder: str | os.PathLike[str],
    step: int,
    *,
    game: str | None = None,
    recipe: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    unit: str = "steps",
    algorithm: str | None = None,
    train_seed: int | None = None,
) -> Path:
    """Write a torch module or state dict to `folder/checkpoint_{step}.safetensors`, atomically.

    `recipe` is a recipe file, or the fields that differ from the conventional pipeline (`{}` if
    none does). With it, nothing is guessed when the file is played; without it, trial play checks.
    """
    from safetensors.torch import save

    if unit not in UNITS or step < 0 or step != int(step):
        raise UsageError(f"step must be a whole number from 0, and unit one of {', '.join(UNITS)}.")
    if game is not None:
        resolve(game)
    if isinstance(recipe, str | os.PathLike):
        recipe = read_recipe(Path(recipe))
    state = model if isinstance(model, Mapping) else model.state_dict()
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    about = {
        "format": SAVED_FORMAT,
        "step": int(step),
        "unit": unit,
        "game": game,
        "algorithm": algorithm,
        "train_seed": None if train_seed is None else str(train_seed),
        "described": recipe is not None,
        "recipe": _layer_settings(model) | check_fields(recipe or {}, "recipe"),
        "order": list(tensors),  # safetensors sorts names, and order shows how layers connect
    }
    path = Path(folder) / f"checkpoint_{int(step)}.safetensors"
    with atomic(path) as partial:
        partial.write_bytes(save(tensors, {"evalviz": json.dumps(about)}))
    return path


def _layer_settings(model: Any) -> dict[str, Any]:
    """What a live module knows and its tensors do not."""
    from torch import nn

    modules = [] if isinstance(model, Mapping) else list(model.modules())
    convs = [module for module in modules if isinstance(module, nn.Conv2d)]
    fields: dict[str, Any] = {}
    if convs and not any(isinstance(conv.padding, str) for conv in convs):
        fields["strides"] = [conv.stride[0] for conv in convs]
        fields["padding"] = [conv.padding[0] for conv in convs]
    kinds = [
        ACTIVATIONS[name] for m in modules if (name := type(m).__name__.lower()) in ACTIVATIONS
    ]
    if kinds:
        fields |= {
            "activation": kinds[0],
            "dense_activation": kinds[-1] if kinds[-1] != kinds[0] else "same",
        }
    return fields
