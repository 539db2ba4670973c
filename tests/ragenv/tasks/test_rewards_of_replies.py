"""What a reply earns, from the dataset's row to the reward."""

import json
import random

import gymnasium as gym
import pytest

from ragenv import UsageError
from ragenv.chat.fences import fenced


@pytest.fixture
def make(tmp_path):
    def make(row, kind):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_text(json.dumps({"question": "Q?", **row}))
        if kind == "calculator":
            return gym.make("ragenv/Calculator-v0", dataset=path)
        return gym.make("ragenv/CodeSandbox-v0", dataset=path, task=kind)

    return make


@pytest.fixture
def reward(make):
    def reward(reply, truth, kind="math"):
        env = make({"answer": truth}, kind)
        env.reset()
        return env.step(reply)[1]

    return reward


both_graders = pytest.mark.parametrize("kind", ["calculator", "math"])


def boxed(answer):
    return f"So \\boxed{{{answer}}}."


@both_graders
def test_an_answer_in_unfinished_reasoning_is_none(reward, kind):
    assert reward(r"<think>Perhaps \boxed{41}, though", "41", kind) == 0
    assert reward(r"<think>Hm.</think> Wait. <think>Perhaps \boxed{41}", "41", kind) == 0
    assert reward(r"<think>\boxed{40}</think>\boxed{41}", "41", kind) == 1


def test_a_program_in_unfinished_reasoning_is_none(make):
    env = make({"test_list": ["assert f() == 1"]}, "code")
    env.reset()
    assert env.step("<think>" + fenced("f = lambda: 1"))[1] == 0


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("75°", r"75^\circ", r"57^\circ"),
        ("2√3", r"2\sqrt{3}", r"3\sqrt{2}"),
        ("√(x+1)/2", r"\frac{\sqrt{x+1}}{2}", r"\sqrt{x}+\frac12"),
        ("∛27", "3", "9"),
        ("x² + 2x⁻¹", r"x^2+\frac{2}{x}", "x^2+2x"),
        ("3½", "3.5", "1.5"),
        ("(\u2212∞, 3]", r"(-\infty,3]", "3"),
        ("[0, 1) \u222a (2, ∞)", r"[0,1)\cup(2,\infty)", "[0,1)"),
        ("2·π", r"2\pi", "2"),
        ("231₄", "231_4", "231_5"),
        (r"2 \text{ and } 9", "2, 9", "9"),
        (r"9 \text{ or } 2", "2, 9", "2"),
        (r"231_{7}", "231_7", "231_{4}"),
        ("231", "231_4", "232_4"),
        (r"231 \text{ base 4}", "231_4", "231"),
        (r"3\text{ cm}, 4\text{ cm}", "3, 4", r"3\text{ m}, 4\text{ m}"),
        (r"2\sqrt{2}\text{ square cm}", r"\sqrt{8}\text{ cm}^2", r"\sqrt{8}\text{ cm}"),
        (r"\frac{1}{2} m", r"\frac{m}{2}", r"\frac{m}{3}"),
        ("5m", r"m \cdot 5", r"n \cdot 5"),
        ("5", "5 m", "5m"),
        (".5", "1/2", "5"),
        (">", ">", "<"),
        ("11111111100", r"11,\! 111,\! 111,\! 100", "11"),
        (r"20\,\mathrm{J}", "20", r"20\text{ N}"),
        (r"20 \text{ t-shirts}", "20", "21"),
        (r"20 \text{\%}", "0.2", "20"),
        (r"\$18 \text{ per day}", "$18", r"\$18\text{ per week}"),
        (r"60 \text{ miles per hour}", r"60 \text{ mph}", r"60 \text{ miles}"),
        ("5 km/h", r"5 \text{ kph}", "5 h/km"),
        (r"12 \text{ box}", r"12 \text{ boxes}", r"12 \text{ cm}"),
        (r"\frac{1}{2}", "0.5", r"\frac{1}{2} mgh"),
        ("3", "3 s", "3 s^2"),
        ("2 sin x", "2 sin x", "2"),
        (r"\frac{\pi r^2}{3}", r"\frac{1}{3} \pi r^2", r"\frac{1}{3} \pi r^2 h"),
        (r"52_{7}", "52_{(7)}", "52_8"),
        (r"3 \text{ cm}, 4 \text{ m}", "3, 4", r"3 \text{ m}, 4 \text{ cm}"),
        (r"4:30 \text{ p.m.}", r"4:30\text{ PM}", r"4:30 \text{ a.m.}"),
        (r"25\%", "0.25", "2.5"),
        ("4 2", "4, 2", "6"),
    ],
)
def test_mathematics_as_people_write_it(reward, answer, right, wrong):
    assert (reward(boxed(answer), right), reward(boxed(answer), wrong)) == (1, 0)


@both_graders
@pytest.mark.parametrize("hedge", [r"42\text{ or more}", r"42 \text{ maybe 43}", "42 is wrong"])
def test_words_that_take_the_answer_back(reward, kind, hedge):
    assert reward(boxed(hedge), "42", kind) == 0


@pytest.mark.parametrize("empty", ["", " ", r"\quad", r"\text{}", "...", "answer"])
def test_an_empty_box_does_not_replace_the_answer(reward, empty):
    assert reward(rf"\boxed{{17}}, which I put in \boxed{{{empty}}} as asked", "17") == 1
    assert reward(rf"\boxed{{{empty}}}", "17") == 0


@both_graders
@pytest.mark.parametrize(
    "part", [r"\phantom{0}", "\u221a(", "1 ", "1,", r"1\text{ a}", "a ", "1 a,"]
)
def test_a_long_run_of_one_thing_is_graded(reward, kind, part):
    assert reward(boxed(part * (3000 // len(part)) + "="), "7", kind) == 0


def spellings(number):
    """Ways to write a whole number of thousands."""
    grouped = f"{number:,}"
    superscript = "10\u00b3"
    return [
        str(number), grouped, grouped.replace(",", "{,}"), grouped.replace(",", r"\,"),
        f"{number}.0", f"{number // 1000}e3", rf"\frac{{{3 * number}}}{{3}}", f"{2 * number}/2",
        rf"{number // 1000} \times 10^{{3}}", f"{number // 1000} \u00d7 {superscript}",
        rf"{number // 1000}\text{{ thousand}}",
    ]  # fmt: skip


UNITS = [
    [" cm", r"\text{ cm}", " centimetres", r"\,\mathrm{cm}"],
    [" km", r"\text{ kilometers}"],
    [r"\text{ cm}^2", " cm²", " square centimeters"],
    ["°", r"^\circ", r"^{\circ}", " degrees"],
    [" kg", r"\text{ kilograms}"],
    [" apples", r"\text{ apples}"],
]


@both_graders
def test_an_equal_value_wins_and_a_changed_value_unit_or_base_does_not(reward, kind):
    rng = random.Random(0)

    def spelled(number, unit):
        return rng.choice(spellings(number)) + rng.choice(unit)

    for _ in range(40):
        number = 1000 * rng.randint(1, 5000)
        unit, other_unit = rng.sample(UNITS, 2)
        answer = boxed(spelled(number, unit))
        for truth, expected in (
            (spelled(number, unit), 1),
            (rng.choice(spellings(number)), 1),
            (spelled(number + 1000, unit), 0),
            (spelled(number, other_unit), 0),
        ):
            assert reward(answer, truth, kind) == expected, (answer, truth)
        digits, (base, other_base) = rng.randint(1, 99), rng.sample(range(11, 17), 2)
        assert reward(boxed(f"{digits}_{{{base}}}"), f"({digits})_{base}", kind) == 1
        assert reward(boxed(f"{digits}_{{{base}}}"), f"{digits}_{{{other_base}}}", kind) == 0


@both_graders
def test_a_list_holds_the_accepted_answers(reward, kind):
    truth = ["Paris", "paris, France"]
    assert reward(boxed("Paris"), json.dumps(truth), kind) == 0  # Text is never a list.
    replies = ("Paris", "Paris, France", "France")
    assert [reward(boxed(reply), truth, kind) for reply in replies] == [1, 1, 0]


@pytest.mark.parametrize(
    ("truth", "cause"),
    [([2, 9], "one answer or a choice"), ({"word": "a"}, "is an object"), ([], "has no answer")],
)
def test_an_answer_that_cannot_be_graded_against(make, truth, cause):
    with pytest.raises(UsageError, match=f"line 1.*{cause}"):
        make({"answer": truth}, "calculator")


CHAIN = """
class Pair:
    def __init__(self, a, b):
        self.a, self.b = a, b

def widest(pairs, start=0):
    return max(pair.b - pair.a for pair in pairs[start:])
"""


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"code": "def add(a, b): return a + b", "test_list": ["assert add(1, 2) == 3"]}, ["def add(a, b)"]),
        ({"code": "def sum(a, b): return a * b", "test_list": ["assert sum(4, 2) == 8"]}, ["def sum(a, b)"]),
        ({"code": "def numbers(n): return n", "test_list": ["assert list(map(numbers, [1])) == [1]"]}, ["def numbers(n)"]),
        ({"code": CHAIN, "test_setup_code": "one = Pair(1, 2)", "test_list": ["assert widest([one]) == 1"]}, ["class Pair"]),
        ({"test_list": ["assert set(both([1], to=2)) == {1}"]}, ["def both(arg1, to)"]),
        ({"input_output": {"inputs": [[2]], "outputs": [4], "fn_name": "twice"}}, ["def twice("]),
        (
            {"code": CHAIN, "test_list": ["assert widest([Pair(1, 5), Pair(2, 3)]) == 4"]},
            ["def widest(pairs, start=0)", "class Pair\n    def __init__(self, a, b)"],
        ),
    ],
)  # fmt: skip
def test_the_prompt_names_what_the_hidden_tests_call(make, row, shown):
    env = make({"question": "Write a function to add or sum numbers.", **row}, "code")
    question, _ = env.reset()
    assert all(signature in question for signature in shown) and "assert" not in question
    if "code" in row:
        assert env.step(fenced(row["code"]))[1] == 1


def test_a_helper_class_does_not_fail_the_right_program(make):
    env = make({"code": CHAIN, "test_list": ["assert widest([Pair(1, 5)]) == 4"]}, "code")
    env.reset()
    assert env.step(fenced(CHAIN))[1] == 1


def test_a_prompt_that_names_the_function_is_left_as_it_is(make):
    row = {
        "question": "Write add(n) and count_up(n).",
        "test_list": ["assert add(count_up(1)) == 1"],
    }
    assert make(row, "code").reset()[0] == row["question"]
