"""Works out how layers connect: by their shapes first, and by their names only to break ties."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, permutations

from evalviz.agents.layers import OWN_MODEL, Layer
from evalviz.core.errors import BadFile
from evalviz.core.recipe import Recipe
from evalviz.core.text import listing, natural, words

MAX_DENSE, MAX_SHUFFLED = 16, 6
IMPALA_STAGE = 5
MAX_COSINES = 256
COSINE_WORDS = frozenset(["cos", "cosine", "tau", "taus"])
EMBEDDING = re.compile(r"embed\w*|phi")
WIRING = (
    "its names do not show {}. Check `evalviz inspect`, "
    "and correct it with --set layers=... --set value_layers=..."
)
ACTOR_WORDS = frozenset(["actor", "critic", "pi", "vf", "logits"])
VALUE_WORDS = frozenset(["v", "val", "value", "vlinear"])
ADVANTAGE_WORDS = frozenset(["a", "adv", "advantage", "alinear", "q"])
Streams = tuple[list[Layer], list[Layer], list[Layer]]


@dataclass
class Structure:
    """Convolutions, then shared dense layers, then the action stream and any value stream."""

    convs: list[Layer]
    shared: list[Layer]
    action: list[Layer]
    value: list[Layer]
    doubts: list[str]
    embedding: Layer | None = None
    embedded: Layer | None = None  # the layer whose input IQN's embedding multiplies

    @property
    def impala(self) -> bool:
        stages = [self.convs[i : i + IMPALA_STAGE] for i in range(0, len(self.convs), IMPALA_STAGE)]
        return len(stages) > 1 and all(
            len(stage) == IMPALA_STAGE
            and all(conv.weight.shape[2:] == (3, 3) for conv in stage)
            and all(conv.outputs == conv.inputs == stage[0].outputs for conv in stage[1:])
            for stage in stages
        )

    @property
    def dense(self) -> list[Layer]:
        return [*self.shared, *self.action]


def connect(layers: list[Layer], recipe: Recipe, ordered: bool) -> Structure:
    """`ordered` says that the file keeps its layers in the order they were declared."""
    convs = _chain([layer for layer in layers if layer.weight.ndim == 4], ordered)
    dense = [layer for layer in layers if layer.weight.ndim == 2]
    if len(dense) > MAX_DENSE:
        raise BadFile(f"has {len(dense)} dense layers, over the limit of {MAX_DENSE}. {OWN_MODEL}")
    _refuse_actor_critic(dense)
    embedding, doubts = _embedding(dense, convs, recipe.head == "implicit")
    dense = [layer for layer in dense if layer is not embedding]
    (shared, action, value), doubtful = (
        (_named(dense, recipe), False) if recipe.layers else _streams(dense, ordered)
    )
    if doubtful:
        unknown = "which layers form the value stream" if value else "the order of its layers"
        doubts.append(WIRING.format(unknown))
    if value and "policy" in set(words(action[-1].name)) - set(words(value[-1].name)):
        _refuse_actor_critic(dense, certain=True)
    if value and shared and shared[-1].outputs == 2 * value[0].inputs:
        half, wide = value[0].inputs, shared.pop()  # PFRL's Rainbow halves one layer
        action, value = [wide.rows(slice(half)), *action], [wide.rows(slice(half, None)), *value]
    structure = Structure(convs, shared, action, value, doubts, embedding)
    if convs and structure.dense[0].inputs % convs[-1].outputs:
        raise BadFile(
            f"has a layer {structure.dense[0].name} that does not fit {convs[-1].name}. "
            f"A layer may be missing. Otherwise: {OWN_MODEL}"
        )
    if embedding:
        structure.embedded = _embedded(structure, embedding)
    return structure


def _refuse_actor_critic(dense: list[Layer], certain: bool = False) -> None:
    """An actor and a critic have a dueling network's shapes, so only names can tell."""
    heads = [
        layer.name
        for layer in dense
        if ACTOR_WORDS & set(words(layer.name)) or re.search("action_net|mlp_extractor", layer.name)
    ]
    critic_alone = all(
        "critic" in words(layer.name) and "actor" not in words(layer.name) for layer in dense
    )
    if (heads and not critic_alone) or certain:
        raise BadFile(
            f"is an actor-critic network ({(heads or [dense[-1].name])[0]}), and evalviz plays "
            "Q networks. To play its most likely action, pass --model file.py:factory."
        )


def _follows(chain: Sequence[Layer]) -> bool:
    return all(first.outputs == second.inputs for first, second in pairwise(chain))


def _cohesion(chain: Sequence[Layer]) -> int:
    """How many layers are followed by a later one of the same name, as `fc1` is by `fc2`."""
    return sum(
        re.sub("[0-9]", "", first.name) == re.sub("[0-9]", "", second.name)
        and natural(first.name) < natural(second.name)
        for first, second in pairwise(chain)
    )


def _chain(convs: list[Layer], ordered: bool) -> list[Layer]:
    orders = permutations(convs) if len(convs) <= MAX_SHUFFLED else iter([tuple(convs)])
    fitting = [list(order) for order in orders if _follows(list(order))]
    if not fitting:
        first, second = next(pair for pair in pairwise(convs) if not _follows(list(pair)))
        raise BadFile(
            f"has a layer {second.name} that does not fit {first.name}. "
            f"A layer may be missing. Otherwise: {OWN_MODEL}"
        )
    return max(fitting, key=_cohesion) if fitting[0] != convs or not ordered else convs


def _embedding(
    dense: list[Layer], convs: list[Layer], told: bool
) -> tuple[Layer | None, list[str]]:
    """IQN's cosine layer: narrow in, and out as wide as the features that it multiplies."""
    named = [
        layer
        for layer in dense
        if any(w in COSINE_WORDS or EMBEDDING.fullmatch(w) for w in words(layer.name))
    ]
    for layer in dense:
        others = [other for other in dense if other is not layer]
        if layer.inputs > MAX_COSINES or not any(o.inputs == layer.outputs for o in others):
            continue
        fed = any(other.outputs == layer.inputs for other in others)
        if convs and not fed and (layer.outputs > 1024 or named == [layer]):
            return layer, []
        if named != [layer] or layer.inputs < 16:
            continue
        # Encoders are called `embed` and `phi` too, so that alone does not break up a chain.
        if (
            told
            or COSINE_WORDS & set(words(layer.name))
            or not any(map(_valid, _deal(dense, ([], [], []))))
        ):
            return layer, []
        if layer is not dense[0]:
            return None, [
                f"{layer.name} was taken for an ordinary layer. If it is IQN's cosine embedding: "
                "--set head=implicit"
            ]
    return None, []


def _embedded(structure: Structure, embedding: Layer) -> Layer:
    dense = structure.dense
    fitting = [
        i
        for i, layer in enumerate(dense)
        if layer.inputs == embedding.outputs and (i or structure.convs)
    ]
    if not fitting:
        raise BadFile(f"has an embedding {embedding.name} that fits no layer. {OWN_MODEL}")
    # Among equal widths, the encoder ends where the names change most.
    return dense[min(fitting, key=lambda i: _likeness(dense[i - 1], dense[i]) if i else -1)]


def _named(dense: list[Layer], recipe: Recipe) -> Streams:
    paths = []
    for names in (recipe.layers, recipe.value_layers):
        by_name = {layer.name: layer for layer in dense}
        if missing := [name for name in names if name not in by_name]:
            raise BadFile(f"has no dense layer {missing[0]}. It has {listing(list(by_name), 12)}.")
        paths.append([by_name[name] for name in names])
    action, value = paths
    shared = [
        first for first, second in zip(action[:-1], value[:-1], strict=False) if first is second
    ]
    streams = shared, action[len(shared) :], value[len(shared) :]
    if not _valid(streams) or not all(map(_follows, streams)):
        raise BadFile("has layers that do not connect as `layers` and `value_layers` say.")
    return streams


def _streams(dense: list[Layer], ordered: bool) -> tuple[Streams, bool]:
    """The likeliest wiring, and whether another is just as likely."""
    orders = list(permutations(dense)) if len(dense) <= MAX_SHUFFLED else [tuple(dense)]
    chains = [order for order in orders if _follows(order) and order[-1].outputs > 1]
    if chains and not (ordered and any(map(_valid, _deal(dense, ([], [], []))))):
        best_order = max(chains, key=_cohesion)
        rivals = sum(_cohesion(order) == _cohesion(best_order) for order in chains)
        return ([], list(best_order), []), rivals > 1
    for order in orders:  # the file's own order comes first, and nearly always fits
        if found := list(filter(_valid, _deal(list(order), ([], [], [])))):
            # One chain where the shapes allow it, unless it would end in a single value.
            if plain := [one for one in found if not one[2] and one[1][-1].outputs > 1]:
                return plain[0], False
            best = max(found, key=lambda one: (_evidence(one), len(one[0]), _in_step(one, dense)))
            tied = sum(_evidence(one) == _evidence(best) for one in found) > 1
            return best, tied and (_evidence(best) <= 0 or len(best[1]) > 1)
    shapes = [f"{layer.name} {list(layer.weight.shape)}" for layer in dense]
    raise BadFile(
        f"has dense layers that form neither one chain nor two streams: {listing(shapes, 8)}. "
        f"A layer may be missing. Otherwise: {OWN_MODEL}"
    )


def _deal(rest: list[Layer], streams: Streams) -> Iterator[Streams]:
    """Every way to hand the layers, in order, to chains in which each fits the one before."""
    if not rest:
        yield streams
        return
    for i, chain in enumerate(streams):
        branched = i == 0 and (streams[1] or streams[2])
        if not branched and _follows([*chain[-1:], rest[0]]):
            grown = [[*c, rest[0]] if j == i else c for j, c in enumerate(streams)]
            yield from _deal(rest[1:], (grown[0], grown[1], grown[2]))


def _valid(streams: Streams) -> bool:
    shared, action, value = streams
    if not action or not value:
        return bool(action) and not shared
    width = action[0].inputs
    wide, narrow = action[-1].outputs, value[-1].outputs
    joined = width == value[0].inputs and (not shared or shared[-1].outputs in (width, 2 * width))
    return joined and wide > narrow and wide % narrow == 0


def _in_step(streams: Streams, dense: list[Layer]) -> bool:
    """Whether the stream that is declared first at its start is so at its end as well."""
    _, action, value = streams
    return not value or len({dense.index(action[i]) < dense.index(value[i]) for i in (0, -1)}) == 1


def _likeness(first: Layer, second: Layer) -> int:
    return len({w for w in words(first.name) if not w.isdigit()} & set(words(second.name)))


def _evidence(streams: Streams) -> int:
    """How far the names bear a reading out. Only words that a stream has to itself count."""
    vocabulary = [
        [{w for w in words(layer.name) if not w.isdigit()} for layer in chain] for chain in streams
    ]
    score = 0
    for i, own, other in ((1, ADVANTAGE_WORDS, VALUE_WORDS), (2, VALUE_WORDS, ADVANTAGE_WORDS)):
        elsewhere = set().union(*vocabulary[0], *vocabulary[3 - i])
        score += sum(
            bool((first & second) - elsewhere) for first, second in pairwise(vocabulary[i])
        )
        score += sum(2 * (bool(own & name) - bool(other & name)) for name in vocabulary[i])
    return score - 3 * (len(streams[1]) != len(streams[2]))
