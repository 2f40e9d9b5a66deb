"""An OpenEnv server, on the port that it prints. The player has three guesses at a digit that the seed gives."""

import socket
from typing import Literal

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    digit: Literal[1, 2, 3]


class Hint(Observation):
    text: str = ""


class Game(Environment):
    def reset(self, seed=None, prize=1.0, **_):
        self.secret = 1 + seed % 3
        self.prize = prize
        self.guesses = 0
        return Hint(text="Guess.")

    def step(self, action, **_):
        self.guesses += 1
        is_right = action.digit == self.secret
        return Hint(text="No.", reward=self.prize if is_right else -0.25, done=is_right or self.guesses == 3)

    @property
    def state(self):
        return State()


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(create_app(Game, Guess, Hint), log_level="critical")).run([listener])
