"""TextWorld's three challenges. A game's kind travels as one name, which also names its cache."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from ragenv.config.validation import Settings

Challenge = Literal["cooking", "coin_collector", "treasure_hunter"]

LAST_LEVELS = {"coin_collector": 300, "treasure_hunter": 30}


class CookingSettings(Settings):
    recipe: int = Field(default=1, ge=1, le=5)
    """How many ingredients the recipe has."""
    take: int = Field(default=1, ge=0, le=5)
    """How many of them must be found. The player starts with the others."""
    go: Literal[1, 6, 9, 12] = 1
    """How many rooms there are."""
    open: bool = False
    """Containers and doors must be opened."""
    cook: bool = False
    """Some ingredients must be cooked."""
    cut: bool = False
    """Some ingredients must be cut."""
    drop: bool = False
    """The player can carry only so much."""

    @model_validator(mode="after")
    def _takes_from_the_recipe(self) -> Self:
        if self.take > self.recipe:
            raise ValueError("take cannot be more than recipe.")
        return self


def names() -> tuple[str, ...]:
    return get_args(Challenge)


def task_name(challenge: Challenge, level: int, cooking: CookingSettings) -> str:
    """Such as `coin_collector+level=5`, or `cooking+recipe=1+take=1+go=1+open=0` and so on."""
    settings = dict(cooking) if challenge == "cooking" else {"level": level}
    return "+".join([challenge, *(f"{key}={int(value)}" for key, value in settings.items())])


def read_task_name(task: str) -> tuple[str, dict[str, Any]]:
    """TextWorld's name for the challenge, and its settings."""
    if task == "tw-simple":
        return task, {"rewards": "dense", "goal": "detailed", "test": False}
    challenge, *pairs = task.split("+")
    settings = {key: int(value) for key, _, value in (pair.partition("=") for pair in pairs)}
    return f"tw-{challenge}", {"split": None, "recipe_seed": 0, **settings}
