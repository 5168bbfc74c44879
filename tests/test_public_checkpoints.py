"""Other people's checkpoints, given nothing but the game."""

import pytest
from helpers import ROOT, cli_json, returns

RECIPES = ROOT / "examples/recipes"
FLOORS = [
    ("masskro0*", "breakout", 300, ()),
    ("*Atari-Pytorch/model/DQN_Pong*", "pong", 15, ()),
    ("*Atari-Pytorch/model/*Enduro*", "enduro", 100, ("--max-frames", 6000)),
    ("ak811*", "pong", 10, ("--difficulty", 2)),
    ("bhctsntrk*", "pong", 5, ()),
    ("azfarus*", "pong", 10, ()),
    ("Whick-End*", "breakout", 40, ("--recipe", RECIPES / "breakout-ram.toml")),
    ("DLR-RM*/dqn", "MountainCar-v0", -125, ()),
    ("DLR-RM*/qrdqn", "CartPole-v1", 475, ()),
    ("*DRL-Pytorch/2.1*", "CartPole-v1", 450, ()),
    ("*DRL-Pytorch/2.4*", "CartPole-v1", 450, ()),
    ("*DRL-Pytorch/2.5*", "CartPole-v1", 450, ()),
    ("udacity*", "LunarLander-v2", 120, ()),
]


@pytest.mark.parametrize(
    ("source", "game", "floor", "flags"), FLOORS, ids=[row[0] for row in FLOORS]
)
def test_it_plays_above_its_floor(data, source, game, floor, flags):
    command = ("eval", data / "public" / source, "--game", game, "--pick", 1, *flags)
    # The best of ten counts, so there is no need to go on once a game has passed.
    assert any(
        max(returns(cli_json(*command, "--episodes", count))[0]) > floor for count in (2, 4, 10)
    )


def test_the_third_party_breakout_run_reaches_its_authors_scores(data):
    result = cli_json(
        "eval",
        data / "public/masskro0+dqn_breakout",
        "--recipe",
        RECIPES / "cropped-nearest.toml",
        *("--noops", 0, "--protocol", "greedy"),  # as its author played
        "--episodes",
        1,
        "--pick",
        3,
    )
    first, middle, last = (checkpoint["mean"] for checkpoint in result["series"][0]["checkpoints"])
    assert first < 10 < middle < last
    assert last > 300


def test_an_agent_trained_from_one_start_is_explained(data):
    result = cli_json(
        "eval", data / "public/*Atari-Pytorch/model/DQN_Pong*", "--episodes", 8, "--no-trial",
        "--max-frames", 4000,
    )  # fmt: skip
    assert any(
        "an odd number" in warning and "--noops 0" in warning for warning in result["warnings"]
    )
