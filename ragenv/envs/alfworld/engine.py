"""Plays and solves ALFWorld's games. It runs only in a worker process.

A game is a PDDL problem, which Fast Downward steps, and a grammar, with which textworld words each
move. textworld's own `PddlEnv` gives the same text. But it translates the problem four times for
each episode, words every command again at each step, and loads a copy of Fast Downward that it never
frees. Here a game is translated once, and all games take turns in one copy.
"""

import functools
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import fast_downward
from textworld.envs.pddl.logic import Atom
from textworld.envs.pddl.logic import GameLogic as Wording
from textworld.generator.game import EntityInfo
from textworld.logic import GameLogic, Placeholder, Proposition, State, Type, Variable

from ragenv.envs.alfworld import games
from ragenv.envs.alfworld.games import GameFile, View
from ragenv.errors import first_line

_MAX_OPEN_GAMES = 256

_downward = fast_downward.load_lib()
"""It holds one game's state at a time."""
_wording = functools.lru_cache(maxsize=_MAX_OPEN_GAMES)(Wording)


def play(file: GameFile, history: tuple[str, ...]) -> View:
    """What the game shows after `history`, all of whose commands were admissible."""
    return _open(file).play(history)


def solve(file: GameFile, history: tuple[str, ...]) -> tuple[str, ...] | None:
    """The fewest commands that win after `history`, or None if the game cannot be won."""
    return _open(file).solve(history)


@functools.lru_cache(maxsize=_MAX_OPEN_GAMES)
def _open(file: GameFile) -> "_Game":
    parts = games.read(file.path)
    try:
        game = _Game(parts["pddl_domain"], parts["grammar"], parts["pddl_problem"])
    except (Exception, SystemExit) as error:  # The translator exits on some mistakes.
        raise games.damaged(file.path, f"it does not load ({first_line(error)})") from error
    if not game.start.commands:
        raise games.damaged(file.path, "its goal cannot be reached")
    return game


class _Game:
    """An *operator* is Fast Downward's name for a move: an action and its arguments."""

    def __init__(self, domain: str, grammar: str, problem: str) -> None:
        self._domain, self._wording = domain, _wording(domain, grammar)
        self._declarations, _, self._goal = games.sections(problem)
        task, translated = fast_downward.pddl2sas(domain, problem)
        self._translated = zlib.compress(translated.encode(), 1)  # It has up to a few megabytes.
        self._types = {each.name: each.type_name for each in task.objects}
        self._parameters = {action.name: action.parameters for action in task.actions}
        self._first_facts = _first_facts(task, self._types)
        self._entities = _entities(self._first_facts.variables)
        self._commands: dict[tuple[str, ...], str] = {}
        self._replay(())
        feedback = self._word("#intro#", self._first_facts, {})
        self.start = self._view(feedback, changed=False)

    def play(self, history: Sequence[str]) -> View:
        if not history:
            return self.start
        facts = self._replay(history[:-1])
        operator = self._admissible()[history[-1]]
        changed = self._apply(operator, facts)
        action, arguments = self._read(operator.name)
        feedback = self._word(self._wording.actions[action].feedback_rule, facts, arguments)
        return self._view(feedback, changed)

    def solve(self, history: Sequence[str]) -> tuple[str, ...] | None:
        facts = " ".join(_for_planning(self._replay(history), self._goal))
        problem = f"{self._declarations}(:init {facts}){self._goal}"
        _, translated = fast_downward.pddl2sas(self._domain, problem, optimize=True)
        if not _downward.solve_sas(translated.encode(), False):
            return None
        plan = (fast_downward.Operator * _downward.get_last_plan_length())()
        _downward.get_last_plan(plan)
        return tuple(self._command(operator.name) for operator in plan)

    def _replay(self, history: Sequence[str]) -> State:
        """Bring Fast Downward to the state after `history`, and return that state's facts."""
        _downward.load_sas(zlib.decompress(self._translated))
        facts = self._first_facts.copy()
        for command in history:
            self._apply(self._admissible()[command], facts)
        return facts

    def _admissible(self) -> dict[str, Any]:
        """The operators that apply now, by their command. Of two with one command, the first counts."""
        operators = (fast_downward.Operator * _downward.get_applicable_operators_count())()
        _downward.get_applicable_operators(operators)
        return {self._command(operator.name): operator for operator in reversed(operators)}

    def _apply(self, operator: Any, facts: State) -> bool:
        """Make a move. Returns whether it changed more than what the player has looked at."""
        effects = (Atom * operator.nb_effect_atoms)()
        _downward.apply_operator(operator.id, effects)
        changed = False
        for effect in effects:
            fact = effect.get_fact(self._types)
            changed |= fact.name != "checked" and not facts.is_fact(fact)
            facts.remove_fact(fact.negate())
            facts.add_fact(fact)
        return changed

    def _view(self, feedback: str, changed: bool) -> View:
        return View(feedback, tuple(sorted(self._admissible())), _downward.check_goal(), changed)

    def _command(self, operator: str) -> str:
        """Wording a command is slow, so those that fill their template alike share the work."""
        action, *values = operator.split()
        template = self._wording.actions[action].template
        pairs = zip(self._parameters[action], values, strict=False)
        key = (action, *(value for each, value in pairs if each.name[1:] in _words(template)))
        if key not in self._commands:
            text = self._word(template, self._first_facts, self._read(operator)[1])
            names = {id: entity.name for id, entity in self._entities.items()}
            self._commands[key] = text.format(**names)
        return self._commands[key]

    def _read(self, operator: str) -> tuple[str, dict[Placeholder, Variable]]:
        action, *values = operator.split()
        return action, {
            Placeholder(each.name[1:], each.type_name): Variable(value, each.type_name)
            for each, value in zip(self._parameters[action], values, strict=False)
        }

    def _word(self, rule: str, facts: State, arguments: dict[Placeholder, Variable]) -> str:
        context = {
            "state": facts,
            "facts": (),
            "variables": {key.name: self._entities[value.name] for key, value in arguments.items()},
            "mapping": arguments,
            "entity_infos": self._entities,
        }
        return str(self._wording.grammar.derive(rule, context))


@functools.lru_cache(maxsize=256)
def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[\w-]+", text))


def _first_facts(task: Any, types: dict[str, str]) -> State:
    logic = GameLogic()
    for name, parents in {each.name: each.supertype_names for each in reversed(task.types)}.items():
        logic.types.add(Type(name, parents))
    # The others are distances, and the translator's note that each thing equals itself.
    atoms = [each for each in task.init if getattr(each, "predicate", "=") != "="]
    facts = (Proposition(a.predicate, [Variable(x, types[x]) for x in a.args]) for a in atoms)
    return State(logic, facts)


def _entities(variables: Iterable[Variable]) -> dict[str, EntityInfo]:
    """Each thing by its id, under ALFWorld's name for it.

    An id holds a kind and a position, as in `mug_bar__plus_01_dot_21`. The things of one kind are
    numbered from the last id to the first, which gives `mug 1`.
    """
    entities, counts = {}, Counter[str]()
    for variable in sorted(variables, key=lambda each: each.name, reverse=True):
        name, has_position, _ = variable.name.partition("_bar_")
        if has_position:
            name += "basin" * ("basin" in variable.name)
            counts[name] += 1
            name = f"{name} {counts[name]}"
        entities[variable.name] = entity = EntityInfo(variable.name, variable.type)
        entity.name, entity.definite, entity.indefinite = name, "the", "a"
    return entities


def _for_planning(facts: State, goal: str) -> list[str]:
    """The facts in PDDL, except that an object which the goal does not concern cannot be picked up.

    The planner searches blindly, and would try carrying every object to every place.
    """
    named = _words(goal)
    types = {f.names[0]: f.names[1] for f in facts.facts if f.name == "objecttype"}
    return sorted(
        f"({fact.name} {' '.join(fact.names)})"
        for fact in facts.facts
        if not fact.is_negation
        and (fact.name != "pickupable" or named & {fact.names[0], types.get(fact.names[0])})
    )
