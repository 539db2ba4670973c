"""The option `success`, by which the user says which episodes are won."""

from collections.abc import Callable

from ragenv.envs.gym.rules import LastStep
from ragenv.errors import UsageError
from ragenv.user.imports import UserFunction

SUCCESS_RULES: dict[str, Callable[[LastStep], bool]] = {
    "terminated": lambda last: last.terminated,
    "survived": lambda last: not last.terminated,
    "rewarded": lambda last: last.terminated and last.reward > 0,
}


def success_rule(given: object) -> Callable[[LastStep], object] | None:
    if given is None:
        return None
    if isinstance(given, str) and given in SUCCESS_RULES:
        return SUCCESS_RULES[given]
    if isinstance(given, int | float) and not isinstance(given, bool):
        return lambda last: last.total >= given
    if not (callable(given) or (isinstance(given, str) and {":", "."} & set(given))):
        raise UsageError(
            f"success={given!r}: choose {', '.join(SUCCESS_RULES)}, a return to reach, or a "
            "function such as file.py:is_won."
        )
    function = UserFunction("success", given, LastStep._fields[:2], LastStep._fields[2:])
    return lambda last: function(*last[:2], **last._asdict())
