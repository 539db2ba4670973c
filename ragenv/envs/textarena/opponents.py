"""Who plays the other seats: chance, the user's function, or a model behind an API."""

import functools
import inspect
import re
import string
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

from pydantic import NonNegativeFloat

from ragenv.api_models.client import ApiClient
from ragenv.chat.reasoning import after_reasoning
from ragenv.config.settings import ApiModel
from ragenv.envs.textarena.match import BRACKETED, Match
from ragenv.errors import Outage, UsageError
from ragenv.tasks.answers import tagged_answer
from ragenv.user.imports import as_object

Opponent = Callable[[Match, Random], str]

_GUESSES = 3000
_RECENT_MESSAGES = 4
_TWO_SQUARES = re.compile(r"[a-h]\d(?P<gap> ?)[a-h]\d")
_BLANK = re.compile(r"\d+|<\w+>|(?<![A-Za-z])[A-Za-z](?![A-Za-z])")


class ModelOpponent(ApiModel):
    temperature: NonNegativeFloat = 0.7
    """The temperature at which it plays."""


def make_opponent(given: str | ModelOpponent | Callable[..., Any]) -> Opponent:
    if given == "random":
        return _random_move
    if isinstance(given, ModelOpponent):
        client = ApiClient(given, "The opponent", "the opponent's key_variable")
        return functools.partial(_model_move, given, client)
    if isinstance(given, str) and not {":", "."} & set(given):
        raise UsageError(
            f"opponent={given}: choose random, self, file.py:name or {{url: URL, model: NAME}}."
        )
    function = as_object(given)
    takes_moves = "moves" in inspect.signature(function).parameters

    def scripted_move(match: Match, rng: Random) -> str:
        moves = {"moves": match.listed_moves()} if takes_moves else {}
        # Its own use of `random` then follows the seed too.
        with match.globals.in_place(quiet=False):
            return str(function(_view(match), **moves))

    return scripted_move


def _random_move(match: Match, rng: Random) -> str:
    """A legal move: one that the game lists, or else one of its examples with other numbers."""
    tried = set()
    for move in _candidates(match, rng):
        if move not in tried and match.is_legal(move):
            return move
        tried.add(move)
    raise Outage(f"The random opponent finds no legal move in {match.game.id}. Choose another.")


def _candidates(match: Match, rng: Random) -> Iterator[str]:
    listed = match.listed_moves()
    yield from (f"[{move}]" for move in rng.sample(listed, len(listed)))
    told = match.told(match.seat)
    rules = "\n".join(message.text for message in told if message.kind == "PROMPT")
    news = "\n".join(message.text for message in told[-_RECENT_MESSAGES:])
    examples = list(dict.fromkeys(BRACKETED.findall(f"{rules}\n{news}")))
    numbers = [*string.digits, *re.findall(r"\d+", f"{rules}\n{news}")]
    for _ in range(_GUESSES if examples else 0):
        example = rng.choice(examples)
        if squares := _TWO_SQUARES.fullmatch(example):
            yield f"[{_two_squares(squares['gap'], rng)}]"
        else:
            yield "[" + _BLANK.sub(lambda blank: _varied(blank[0], numbers, rng), example) + "]"
    yield from (f"[{move}]" for move in (*examples, *rng.sample(string.digits, 10)))
    yield "I pass."


def _two_squares(gap: str, rng: Random) -> str:
    """A short move in a straight line on a board of up to 8x8, such as `b2 c3`."""
    column, row, steps = rng.randrange(8), rng.randrange(8), rng.choice([1, 1, 2, 3])
    to_column, to_row = ((each + steps * rng.randint(-1, 1)) % 8 for each in (column, row))
    return f"{'abcdefgh'[column]}{row + 1}{gap}{'abcdefgh'[to_column]}{to_row + 1}"


def _varied(blank: str, numbers: Sequence[str], rng: Random) -> str:
    """Another number for a number. A letter may stay, be another coordinate, or stand for a number."""
    number = rng.choice(string.digits if rng.random() < 0.7 else numbers)
    if blank.isdigit() or blank.startswith("<"):
        return number
    letter = rng.choice("abcdefghij")
    return rng.choice([blank, letter.upper() if blank.isupper() else letter, number])


def _model_move(settings: ModelOpponent, client: ApiClient, match: Match, rng: Random) -> str:
    """Ask the model for a move. A reply with none is an outage, or the policy would win for free."""
    message = {"role": "user", "content": f"{_view(match)}\n\nReply with your move only."}
    reply = client.complete(
        {"messages": [message], "temperature": settings.temperature, "seed": rng.getrandbits(31)}
    )
    move = tagged_answer(after_reasoning(reply.text)).strip()
    if reply.defect or not move:
        cause = reply.defect or "is empty, apart from any reasoning"
        raise Outage(f"The opponent at {settings.url} made no move. Its reply {cause}.")
    return move


def _view(match: Match) -> str:
    return "\n".join(map(str, match.told(match.seat)))
