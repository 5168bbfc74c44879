"""From a file's bytes to a network of whichever kind, or to the facts about it."""

from typing import Any

import numpy as np

from evalviz.agents.facts import Facts, assemble, read_facts, run_notes
from evalviz.agents.graph import build_graph
from evalviz.agents.network import GraphNetwork, Network
from evalviz.agents.opaque import ModuleNetwork, OnnxNetwork, Opaque
from evalviz.core.code import UserCode
from evalviz.core.episode import Game
from evalviz.core.errors import BadFile
from evalviz.core.recipe import Recipe
from evalviz.games.catalogue import action_set
from evalviz.series.containers import sniff


def load_network(data: bytes, recipe: Recipe, game: Game, code: UserCode) -> Network:
    actions = len(action_set(game, recipe))
    if code.model:
        return ModuleNetwork(data, code.model, recipe, actions)
    if sniff(data[:64]) == "onnx":
        return OnnxNetwork(data, recipe, actions)
    weights, _, members = assemble(data, recipe)
    return GraphNetwork(build_graph(members, recipe, actions, weights.notes))


def examine(data: bytes, recipe: Recipe, code: UserCode) -> Facts:
    """A file's facts. An opaque network gives up its outputs only by being run once."""
    if code.model:
        module = ModuleNetwork(data, code.model, recipe, 1)
        first = next((p for p in module.module.parameters() if p.ndim in (2, 4)), None)
        if first is None:
            raise BadFile(f"has no layer in {code.model.name}() that takes a state.")
        shape = [first.shape[1], *(recipe.state_shape[1:] if first.ndim == 4 else ())]
        return _opaque_facts(
            module,
            f"{module.weights.kind}, in {code.model.name}()",
            shape,
            module.weights.notes,
            {},
        )
    if sniff(data[:64]) != "onnx":
        return read_facts(data, recipe)
    onnx = OnnxNetwork(data, recipe, 1)
    shape = [side or usual for side, usual in zip(onnx.shape, recipe.state_shape, strict=False)]
    fields: dict[str, Any] = {"scale": 1.0} if onnx.takes_bytes else {}
    if len(shape) == 3 and tuple(shape[1:]) != recipe.state_shape[1:]:
        fields["size"] = shape[1:]
    return _opaque_facts(onnx, "onnx", shape, {}, fields)


def _opaque_facts(
    network: Opaque, container: str, shape: list[int], notes: dict[str, Any], fields: dict[str, Any]
) -> Facts:
    outputs = network.outputs(np.zeros((1, *shape), np.uint8))
    if not np.isfinite(outputs).all():
        raise BadFile("gives non-finite Q values: training diverged. Use an earlier file.")
    return Facts(
        container=container,
        description=(f"{shape} in, {list(outputs.shape[1:])} out",),
        pixels=len(shape) == 3,
        inputs=shape[0],
        outputs=outputs.size,
        warnings=tuple(network.warnings),
        **run_notes(notes, fields),
    )
