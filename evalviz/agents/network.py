"""Batched Q functions: rebuilt from tensors, read from ONNX, or made by the user's code."""

import copy
import functools
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from evalviz.agents import runtime
from evalviz.agents.facts import Facts, assemble, read_facts, run_notes
from evalviz.agents.graph import Graph, build_graph
from evalviz.agents.interpreter import Interpreter, on_numpy, softmax
from evalviz.core.code import Function, UserCode
from evalviz.core.episode import Game
from evalviz.core.errors import BadFile, one_line
from evalviz.core.recipe import Recipe
from evalviz.games.catalogue import action_set
from evalviz.series.containers import sniff
from evalviz.series.weights import read_weights


class Network(ABC):
    """States are (batch, channels, height, width) or (batch, width), before any scaling."""

    noise_size = 0

    @abstractmethod
    def q(self, states: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray: ...

    def exact(self, states: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """Q values of a batch of one, as independent of machine and batch as can be had."""
        return self.q(states, noise)

    def returns(self, states: np.ndarray) -> np.ndarray | None:
        """(batch, action, atom): probabilities or quantiles, for the heads that have them."""
        return None


class GraphNetwork(Network):
    def __init__(self, graph: Graph) -> None:
        self.graph, self.noise_size = graph, graph.noise_size
        self._session: Any = None

    def _run(self, name: str, states: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        if self._session is None:
            try:
                self._session = runtime.open_session(runtime.serialise(self.graph, states))
            except Exception as error:  # the runtime's errors share no base class
                raise BadFile(f"does not fit its recipe: {one_line(error)}") from error
        inputs = {"state": states}
        if self.noise_size:
            inputs["noise"] = self.no_noise(len(states)) if noise is None else noise
        result: np.ndarray = self._session.run([name], inputs)[0]
        return result

    def no_noise(self, count: int) -> np.ndarray:
        return np.zeros((count, self.noise_size), np.float32)

    def q(self, states: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        return self._run(self.graph.q, states, noise)

    def returns(self, states: np.ndarray) -> np.ndarray | None:
        return self._run(self.graph.returns, states, None) if self.graph.returns else None

    @functools.cached_property
    def _double(self) -> Interpreter:
        return on_numpy(self.graph)

    def trace(self, states: np.ndarray, noise: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Every value of the graph, in float64."""
        noise = self.no_noise(len(states)) if noise is None else noise
        return self._double.run(states.astype(np.float64), noise)

    def exact(self, states: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        return self.trace(states, noise)[self.graph.q]


class Opaque(Network):
    """Its layers are hidden from us, but the recipe still scales its input and reads its head."""

    def __init__(self, recipe: Recipe, actions: int) -> None:
        self.recipe, self.actions = recipe, actions

    @abstractmethod
    def outputs(self, states: np.ndarray, exact: bool = False) -> np.ndarray: ...

    def scaled(self, states: np.ndarray, dtype: type = np.float32) -> np.ndarray:
        return (states.astype(dtype) - self.recipe.offset) / self.recipe.scale

    def _atoms(self, outputs: np.ndarray) -> np.ndarray:
        if self.recipe.layout == "atoms_first":
            atoms = outputs.reshape(len(outputs), -1, self.actions).swapaxes(1, 2)
        else:
            atoms = outputs.reshape(len(outputs), self.actions, -1)
        already = atoms.min() >= 0 and np.allclose(atoms.sum(2), 1, atol=1e-3)
        return softmax(atoms, 2) if self.recipe.head == "categorical" and not already else atoms

    def _expect(self, outputs: np.ndarray) -> np.ndarray:
        if self.recipe.head == "scalar":
            return outputs.reshape(len(outputs), self.actions)
        atoms = self._atoms(outputs)
        support = np.linspace(*self.recipe.support, atoms.shape[2])
        return np.asarray(atoms @ support if self.recipe.head == "categorical" else atoms.mean(2))

    def q(self, states: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        return self._expect(self.outputs(states))

    def exact(self, states: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        return self._expect(self.outputs(states, exact=True))

    def returns(self, states: np.ndarray) -> np.ndarray | None:
        return None if self.recipe.head == "scalar" else self._atoms(self.outputs(states))


class OnnxNetwork(Opaque):
    def __init__(self, data: bytes, recipe: Recipe, actions: int) -> None:
        super().__init__(recipe, actions)
        try:
            self._session = runtime.open_session(data)
        except Exception as error:
            raise BadFile(
                f"is no usable ONNX model ({one_line(error):.100}). Export it again as one file."
            ) from error
        inputs = self._session.get_inputs()
        outputs = [out for out in self._session.get_outputs() if "int" not in out.type]
        if len(inputs) != 1 or not outputs or len(inputs[0].shape) not in (2, 4):
            raise BadFile("must take one batch of states and return Q values. Export it so.")
        self._input, self._output = inputs[0], outputs[0].name
        self._dtype = {"tensor(uint8)": np.uint8, "tensor(double)": np.float64}.get(
            self._input.type, np.float32
        )
        shape = [side if isinstance(side, int) else 0 for side in self._input.shape[1:]]
        self._channels_last = len(shape) == 3 and 0 < shape[2] < min(shape[0] or 84, 17)
        self.shape = [shape[2], *shape[:2]] if self._channels_last else shape
        self.takes_bytes = self._dtype is np.uint8

    def outputs(self, states: np.ndarray, exact: bool = False) -> np.ndarray:
        x = states.astype(np.uint8) if self.takes_bytes else self.scaled(states, self._dtype)
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)) if self._channels_last else x
        batches = np.split(x, len(x)) if self._input.shape[0] == 1 else [x]
        try:
            return np.concatenate(
                [self._session.run([self._output], {self._input.name: b})[0] for b in batches]
            )
        except Exception as error:
            raise BadFile(f"does not take its recipe's states: {one_line(error)}") from error


class ModuleNetwork(Opaque):
    """The user's own torch module, with the file's tensors loaded into it."""

    def __init__(self, data: bytes, factory: Function, recipe: Recipe, actions: int) -> None:
        import torch

        super().__init__(recipe, actions)
        torch.set_num_threads(1)
        self.weights = read_weights(data, recipe.network)
        self.module = factory()
        if not isinstance(self.module, torch.nn.Module):
            raise BadFile(f"needs a torch module, which {factory.name}() did not return.")
        tensors = self.weights.tensors
        wanted = {
            n: t for n, t in self.module.state_dict().items() if not n.endswith("batches_tracked")
        }
        first = next(iter(wanted), "")
        prefixes = [name.removesuffix(first) for name in tensors if name.endswith(first)] or [""]
        prefix = max(prefixes, key=lambda p: sum(p + name in tensors for name in wanted))
        for name, own in wanted.items():
            saved = tensors.get(prefix + name)
            if saved is None or saved.shape != own.shape:
                raise BadFile(
                    f"lacks a tensor {name} of shape {list(own.shape)}, which {factory.name}() has."
                )
            if not np.isfinite(saved).all():
                raise BadFile(
                    f"has non-finite weights in {name}: training diverged. Use an earlier file."
                )
            own.copy_(torch.tensor(saved))
        self.module.eval()

    @functools.cached_property
    def _double(self) -> Any:
        return copy.deepcopy(self.module).double()

    def outputs(self, states: np.ndarray, exact: bool = False) -> np.ndarray:
        import torch

        double = exact and self._double is not None
        x = torch.from_numpy(self.scaled(states, np.float64 if double else np.float32))
        try:
            with torch.inference_mode():
                result = (self._double if double else self.module)(x)
            return np.asarray((result[0] if isinstance(result, tuple) else result).numpy())
        except Exception as error:
            if double:  # a module that casts its own input to float32 cannot run in float64
                self.__dict__["_double"] = None
                return self.outputs(states)
            raise BadFile(
                f"was given states of shape {list(x.shape)}, and the --model failed: "
                f"{one_line(error)}. Set size and stack with --set."
            ) from error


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
        **run_notes(notes, fields),
    )
