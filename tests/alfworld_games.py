"""Small games in ALFWorld's format: a kitchen with a table, a fridge, two mugs and an egg."""

import importlib.util
import json

import pytest

needs_planner = pytest.mark.skipif(
    not importlib.util.find_spec("fast_downward"), reason="needs ALFWorld's planner"
)

DOMAIN = """
(define (domain kitchen) (:requirements :adl :typing)
 (:types receptacle object otype)
 (:predicates (at ?r - receptacle) (inReceptacle ?o - object ?r - receptacle) (holds ?o - object)
  (holdsAny) (pickupable ?o - object) (objectType ?o - object ?t - otype) (cold ?r - receptacle)
  (isCool ?o - object) (checked ?r - receptacle) (fits ?o - object))
 (:action go :parameters (?from - receptacle ?r - receptacle)
  :precondition (and (at ?from) (not (at ?r))) :effect (and (not (at ?from)) (at ?r)))
 (:action examine :parameters (?r - receptacle) :precondition (at ?r) :effect (checked ?r))
 (:action take :parameters (?o - object ?r - receptacle)
  :precondition (and (pickupable ?o) (at ?r) (inReceptacle ?o ?r) (not (holdsAny)))
  :effect (and (holds ?o) (holdsAny) (not (inReceptacle ?o ?r))))
 (:action put :parameters (?o - object ?r - receptacle)
  :precondition (and (holds ?o) (at ?r) (fits ?o))
  :effect (and (inReceptacle ?o ?r) (not (holds ?o)) (not (holdsAny))))
 (:action cool :parameters (?o - object ?r - receptacle)
  :precondition (and (holds ?o) (at ?r) (cold ?r)) :effect (isCool ?o)))
"""
CONTENTS = "Here: [{o.name | inreceptacle(o:object, r:receptacle)}]."
RULES = {
    "intro": "A kitchen.\n\nYour task is to: cool a mug and put it on the table.",
    "went": f"At {{r.name}}. {CONTENTS}",
    "examined": CONTENTS,
    "done": "Done.",
    "list_empty": "nothing",
    "list_separator": ", ",
    "list_last_separator": ", and ",
}
ACTIONS = {
    "go": ("go to {r}", "went"),
    "examine": ("examine {r}", "examined"),
    "take": ("take {o} from {r}", "done"),
    "put": ("move {o} to {r}", "done"),
    "cool": ("cool {o} with {r}", "done"),
}
GRAMMAR = (
    f'grammar :: """{json.dumps({name: [{"rhs": text}] for name, text in RULES.items()})}""";\n'
)
GRAMMAR += "".join(
    f'action {name} {{\n template :: "{template}";\n feedback :: "#{rule}#";\n}}\n'
    for name, (template, rule) in ACTIONS.items()
)
# The egg fits nowhere, so whoever takes it can no longer win.
PROBLEM = """
(define (problem kitchen) (:domain kitchen)
 (:objects Table_bar_1 Fridge_bar_1 Sink_bar_{room}_bar_SinkBasin - receptacle
  Mug_bar_1 Mug_bar_2 Egg_bar_1 Fork_bar_1 - object MugType - otype)
 (:init (at Table_bar_1) (cold Fridge_bar_1) (checked Sink_bar_{room}_bar_SinkBasin)
  (inReceptacle Mug_bar_1 Table_bar_1) (inReceptacle Mug_bar_2 Fridge_bar_1)
  (inReceptacle Egg_bar_1 Table_bar_1) (inReceptacle Fork_bar_1 Table_bar_1)
  (objectType Mug_bar_1 MugType) (objectType Mug_bar_2 MugType)
  (pickupable Mug_bar_1) (pickupable Egg_bar_1) (pickupable Fork_bar_1)
  (fits Mug_bar_1) (fits Fork_bar_1))
 (:goal (exists (?o - object) ; (isSliced ?o)
  (and (objectType ?o MugType) {condition} (inReceptacle ?o Table_bar_1)))))
"""
PLAN = [
    "take mug 2 from table 1",
    "go to fridge 1",
    "cool mug 2 with fridge 1",
    "go to table 1",
    "move mug 2 to table 1",
]


def write_game(path, room=0, condition="(isCool ?o)", **parts):
    """Games in different rooms are different tasks, though they play alike."""
    problem = PROBLEM.format(room=room, condition=condition)
    game = {"pddl_domain": DOMAIN, "grammar": GRAMMAR, "pddl_problem": problem, "solvable": True}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(game | parts))
    return path


def write_download(root, **rooms):
    """ALFWorld's folders. Each keyword names one, and gives the rooms of its games."""
    rooms = rooms or {"train": (1, 2, 3), "valid_seen": (4, 5), "valid_unseen": (6,)}
    for name, numbers in rooms.items():
        for room in numbers:
            write_game(root / "json_2.1.1" / name / "task" / str(room) / "game.tw-pddl", room)
    return root
