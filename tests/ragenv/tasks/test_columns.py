"""A dataset says what it became: each column reaches the prompt or the grader, or is reported."""

import json
import logging

import gymnasium as gym
import pytest

from ragenv import UsageError
from ragenv.cli import main as ragenv
from ragenv.splits import task_id, text_id
from ragenv.tasks.columns import Columns
from ragenv.tasks.problems import problems
from ragenv.tasks.tables import read_table

CITIES = ["Oslo", "Rome", "Lima"]
LISTED = "Q?\nA. Oslo\nB. Rome\nC. Lima"


@pytest.fixture
def saved(tmp_path):
    def saved(*rows):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return saved


def read(path, needs="answer", version=2, **columns):
    chosen = Columns.parse(columns)
    return problems(read_table(str(path), chosen.names()), chosen, needs, None, version).all


def rewards(path, replies, **columns):
    env = gym.make("ragenv/QA-v0", dataset=path, columns=columns)
    return [(env.reset(options={"index": 0}), env.step(reply)[1])[1] for reply in replies]


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.mark.parametrize(
    ("row", "question", "accepted"),
    [
        ({"question": "Q?", "answer": "So 3+4.\n#### 7"}, "Q?", ["7"]),
        ({"problem": "Q?", "type": "Algebra", "solution": "So \\boxed{7}."}, "Q?", ["7"]),
        ({"problem": "Q?", "solution": "\\boxed{7}", "messages": chat("Q?", "\\boxed{7}")}, "Q?", ["7"]),
        ({"instruction": "Add", "input": "3 4", "output": "7", "text": "Add 3 4: 7"}, "Add\n3 4", ["7"]),
        ({"question": "Q?", "input": "3 4", "answer": 7, "label": "easy"}, "Q?\n3 4", ["7"]),
        ({"instruction": "Add", "input": float("nan"), "output": "7"}, "Add", ["7"]),
        ({"input": "Q?", "context": "P.", "answers": ["x", "y"]}, "P.\n\nQ?", ["x", "y"]),
        ({"Body": "P.", "Question": "Q?", "Answer": 7.0}, "P.\n\nQ?", ["7"]),
        ({"question": "Q?", "passage": "P.", "answer": True}, "P.\n\nQ?", ["True"]),
        ({"prompt": "P. So Q?", "context": "P.", "target": "x"}, "P. So Q?", ["x"]),
        ({"question": "Q?", "context": "P.", "answers": {"text": ["x", "y"], "answer_start": [0, 4]}}, "P.\n\nQ?", ["x", "y"]),
        ({"question": "Q?", "answers": [{"text": "x", "answer_start": 0}]}, "Q?", ["x"]),
        ({"Question": "Q?", "Answer": {"Value": "x", "Aliases": ["y"], "Type": "z"}}, "Q?", ["x", "y"]),
        ({"prompt": chat("Q?"), "reward_model": {"ground_truth": {"target": ["x", "y"]}}}, "Q?", ["x", "y"]),
        ({"prompt": chat("Q?"), "context": "Hidden.", "reward_model": {"ground_truth": "x"}}, "Q?", ["x"]),
        ({"prompt": chat("Q?"), "problem": "Other", "reward_model": {"ground_truth": "x"}}, "Q?", ["x"]),
        ({"question": "Q?", "context": [["T", ["a.", " b."]], ["U", ["c."]]], "answer": "x"}, "T: a. b.\n\nU: c.\n\nQ?", ["x"]),
        ({"question": "Q?", "context": {"title": ["T"], "sentences": [["a.", "b."]]}, "answer": "x"}, "T: a. b.\n\nQ?", ["x"]),
        ({"question": "Q?", "paragraphs": [{"title": "T", "text": "a.", "is_supporting": True}], "answer": "x"}, "T: a.\n\nQ?", ["x"]),
        ({"question": "Q?", "table": [["n", "m"], [1, 2]], "answer": "x"}, "n | m\n1 | 2\n\nQ?", ["x"]),
        ({"messages": chat("Q?", "So \\boxed{7}")}, "Q?", ["7"]),
        ({"messages": chat("Q?", "<think>Hm.</think> Rome")}, "Q?", ["Rome"]),
        ({"messages": chat("Q?", "It is seven."), "answer": 7}, "Q?", ["7"]),
        ({"prompt": chat("Q?"), "completion": [{"role": "assistant", "content": "7"}]}, "Q?", ["7"]),
        ({"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "7"}]}, "Q?", ["7"]),
    ],
)  # fmt: skip
def test_well_known_layouts_need_no_settings(saved, row, question, accepted):
    [problem] = read(saved(row))
    assert (problem.question, list(problem.accepted)) == (question, accepted)
    assert problem.messages in (None, tuple(chat(question)))


def test_the_columns_of_a_programming_task(saved):
    row = {"question": "Double it.", "starter_code": "def f(x):", "solutions": '["f = 1", "f = 2"]'}
    row |= {"entry_point": "f", "test": "def check(f):\n    assert f(2) == 4"}
    [problem] = read(saved(row | {"input_output": [{"input": "x = 2", "output": "4"}]}), "tests")
    assert (problem.question, problem.solution) == ("Double it.\ndef f(x):", "f = 1")
    assert "assert f(2) == 4" in problem.tests.asserts[0] and not problem.tests.cases


def test_only_the_last_reply_of_a_chat_is_the_answer(saved):
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {}}]}
    history = chat("1+1?", "2", "3+4?")
    ending = [call, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "#### 7"}]
    [problem] = read(saved({"messages": history + ending}))
    assert (list(problem.messages), problem.answer, problem.solution) == (history, "7", "#### 7")
    assert problem.ground_truth == "#### 7"


@pytest.mark.parametrize(
    ("column", "endings", "columns", "is_shown"),
    [
        ("messages", ["Let me think.", "Let me think."], {}, True),
        ("prompt", ["It is"], {}, True),
        ("messages", ["It is seven."], {}, False),
        ("prompt", ["It is 7"], {}, False),
        ("prompt", ["It is seven.", "It is eight."], {}, False),
        ("prompt", ["Add 3", "Add 5"], {"prefill": True}, True),
        ("prompt", ["It is"], {"prefill": False}, False),
    ],
)
def test_the_start_of_a_reply_is_shown_but_a_whole_one_is_not(
    saved, column, endings, columns, is_shown
):
    rows = [{column: chat(f"Q{n}?", text), "answer": 7 + n} for n, text in enumerate(endings)]
    shown = chat("Q0?", endings[0]) if is_shown else chat("Q0?")
    assert list(read(saved(*rows), **columns)[0].messages) == shown


def test_a_system_prompt_opens_the_chat_and_keeps_the_instructions(saved):
    system = {"role": "system", "content": "Be brief."}
    [plain] = read(saved({"system": "Be brief.", "question": "Q?", "answer": 1}))
    assert plain.opening("Box it.") == (system, *chat("Box it.\nQ?"))
    [whole] = read(saved({"system_prompt": "Be brief.", "messages": chat("Q?"), "answer": 1}))
    assert whole.opening("Box it.") == (system, *chat("Q?"))


@pytest.mark.parametrize(
    ("fields", "answers"),
    [
        ({"choices": CITIES}, [1, 0]),
        ({"choices": CITIES}, [2, 3]),
        ({"choices": json.dumps(CITIES)}, ["b", "(C)"]),
        ({"options": "a ) Oslo , b ) Rome , c ) Lima"}, ["b"]),
        ({"options": "A. Oslo\nB. Rome\nC. Lima"}, ["B"]),
        ({"options": CITIES}, ["Rome", "lima"]),
        ({"options": ["A) Oslo", "B) Rome", "C) Lima"]}, ["B) Rome", "A"]),
        ({"options": dict(zip("CAB", ["Lima", "Oslo", "Rome"], strict=True))}, ["B", "A"]),
        ({"choices": {"text": CITIES, "label": ["1", "2", "3"]}}, ["2", "1"]),
        ({"choices": [{"label": n, "text": c} for n, c in zip("ABC", CITIES, strict=True)]}, ["B"]),
        (dict(zip("ABCD", [*CITIES, ""], strict=True)), ["B"]),
        (dict(zip(["option_a", "option_b", "option_c"], CITIES, strict=True)), ["B"]),
        (dict(zip(["choice0", "choice1", "choice2"], CITIES, strict=True)), [1, 0]),
    ],
)
def test_choices_are_shown_and_graded(saved, fields, answers):
    path = saved(*({"question": "Q?", **fields, "answer": answer} for answer in answers))
    assert read(path)[0].question == LISTED
    right, wrong = ["B", "(B)", "Rome", "B. Rome"], ["A", "C", "Oslo", "1", "2", "A. Rome"]
    assert rewards(path, right + wrong) == [1] * len(right) + [0] * len(wrong)


def test_choices_inside_the_question(saved):
    inner = {"stem": "Q?", "choices": [{"text": city} for city in CITIES]}
    rows = (
        {"question": inner, "answerKey": "B"},
        {"question": LISTED, "options": CITIES, "label": "B"},
    )
    for row in rows:
        assert [(it.question, it.answer) for it in read(saved(row))] == [(LISTED, "B")]


def test_an_answer_that_could_name_two_choices_is_refused(saved):
    path = saved({"question": "Q?", "choices": [2, 1, 5], "answer": 2})
    with pytest.raises(
        UsageError, match=r"text or index_from_0 or index_from_1.*columns.answer_as"
    ):
        read(path)
    ways = ("text", "index_from_1", "index_from_0")
    assert [read(path, answer_as=way)[0].answer for way in ways] == ["A", "B", "C"]
    types = saved({"question": "Q?", "choices": ["B", "A", "O"], "answer": "A"})
    assert rewards(types, ["A", "B"], answer_as="label") == [1, 0]
    assert rewards(types, ["A", "B"], answer_as="text") == [0, 1]


@pytest.mark.parametrize(
    ("rows", "cause", "columns"),
    [
        ([{"input": "Q?", "label": "maths", "output": "19"}], "answer could be in label or output. Choose with columns.answer", {"answer": "output"}),
        ([{"question": "Q?", "answer": "So it is 19", "final_answer": "19"}], "answer or final_answer", {"answer": "final_answer"}),
        ([{"messages": chat("Q?", "19"), "label": "maths"}], "label or messages", {"answer": "messages"}),
        ([{"prompt": "import os", "query": "Q?", "answer": 19}], "question could be in prompt or query. Choose with columns.question", {"question": "query"}),
        ([{"question": "Q?", "prompt": f"Given {n}: Q?", "answer": 19} for n in "xy"], "question or prompt", {"question": "question"}),
        ([{"prompt": f"import m{n % 2}", "task": "Q?" + " x" * n, "answer": 19 + n} for n in range(8)], "prompt has only 2 different values in 8 rows.* in task", {"question": "task"}),
        ([{"question": "Q?", "text": "P.", "answer": 19}], "columns.context=text", {"context": False}),
        ([{"question": "Q?", "context": {"id": 4}, "answer": 19}], "columns.context=context.FIELD", {"context": False}),
        ([{"question": "Q?", "options": {"seconds": 4}, "answer": 19}], "columns.choices=false", {"choices": False}),
        ([{"question": "Q?", "choices": CITIES, "answer": a} for a in (19, 0)], "line 1: the answer '19' names none", {"choices": False}),
        ([{"question": "Q?", "gold": 1, "ground_truth": {"sum": 19}}], "columns.answer=ground_truth.sum", {"answer": "ground_truth.sum"}),
    ],
)  # fmt: skip
def test_what_is_ambiguous_is_refused_with_the_setting_that_decides(saved, rows, cause, columns):
    with pytest.raises(UsageError, match=cause):
        read(saved(*rows))
    first = read(saved(*rows), **columns)[0]
    assert (first.question, first.answer) == ("Q?", "19")


def test_repeated_rows_templates_and_a_formulas_letters_are_not_ambiguous(saved):
    rows = [
        {
            "question": f"Q{n % 2}?",
            "prompt": f"Think! q{n % 2}",
            "answer": n % 2,
            "note": f"try {n}",
        }
        | {"a": 1, "b": 0, "c": 5}
        for n in range(8)
    ]
    assert [problem.question for problem in read(saved(*rows))] == ["Q0?", "Q1?"] * 4


def test_several_right_choices_are_refused(saved):
    with pytest.raises(UsageError, match="names none of the row's choices"):
        read(saved({"question": "Q?", "choices": CITIES, "answer": ["A", "B"]}))


@pytest.mark.parametrize(
    "whole",
    [
        {"Data": [{"Question": "P.\n\nQ?", "Answer": "x"}], "Version": 1},
        {"canary": "c", "examples": [{"input": "P.\n\nQ?", "target": "x"}]},
        {
            "data": [
                {"paragraphs": [{"context": "P.", "qas": [{"question": "Q?", "answers": ["x"]}]}]}
            ]
        },
        {"question": "Q?", "passages": [{"text": "P."}], "answer": "x"},
    ],
)
def test_rows_inside_an_object(saved, whole):
    assert [(it.question, it.answer) for it in read(saved(whole))] == [("P.\n\nQ?", "x")]


def test_the_columns_are_reported_once(saved, caplog):
    row = {"id\x1b[2J": 1, "Passage": "P.", "question": "Q?", "options": CITIES, "label": 0}
    path = saved(*(row | {"question": f"Q{n}?"} for n in range(40)))
    with caplog.at_level(logging.INFO, "ragenv"):
        for split in ("train", "val", "train"):
            gym.make("ragenv/QA-v0", dataset=path, split=split)
    assert caplog.messages == [
        f"Columns of {path}: question = question; context = Passage; choices = options; answer = "
        "label. Unused: id [2J. An answer names its choice by index_from_0."
    ]


def test_a_word_among_numbers_is_pointed_out(saved, caplog):
    rows = [{"question": f"Q{n}?", "answer": answer} for n, answer in enumerate([1, 5, "k.A.", 9])]
    with caplog.at_level(logging.INFO, "ragenv"):
        read(path := saved(*rows))
    assert f"such as 'k.A.' in {path}, line 3" in caplog.text


def test_a_date_and_a_missing_passage_are_pointed_out(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("passage,question,answer\nP.,Q?,1\n,When?,04/03/2024")
    with caplog.at_level(logging.INFO, "ragenv"):
        read(path)
    assert f"spell a date as the file does: '04/03/2024' in {path}, line 3" in caplog.text
    assert f"no passage in 1 of the 2 rows, such as {path}, line 3" in caplog.text


def test_what_is_shown_decides_the_id_and_the_old_id_is_kept(saved):
    def only(row, version=2):
        return read(saved({"answer": "A"} | row), version=version)[0]

    plain = only({"question": "Q?"})
    assert plain.id == task_id("Q?") == only({"messages": chat("Q?", "A")}).id
    others = [{"context": "P."}, {"context": "R."}, {"choices": CITIES}, {"choices": CITIES[::-1]}]
    fuller = [only({"question": "Q?"} | other) for other in others]
    assert len({problem.id for problem in [plain, *fuller]}) == 5
    assert {problem.asked for problem in fuller} == {"Q?"}
    assert {only({"question": "Q?"} | other, 1).id for other in [{}, *others]} == {plain.id}
    assert fuller[0].id == only({"messages": chat("P.\nQ?")}).id == text_id("P. Q?")
    alpaca = {"instruction": "Add", "input": "3 4"}
    assert only(alpaca).id == only(alpaca, 1).id == task_id("Add 3 4")


@pytest.mark.parametrize(
    "fields",
    [
        {"system": "Be brief.", "context": "P.", "choices": CITIES},
        {"question": chat("1+1?", "2", "Q?")},
    ],
)
def test_an_export_keeps_the_prompt_the_answers_and_the_id(saved, tmp_path, fields):
    path = saved({"question": "Q?", "answer": "B"} | fields)
    sizes = ["--train", "1", "--val", "0", "--test", "0", "--format", "jsonl"]
    files = f"options.dataset={{train: {path}, val: {saved({'question': 'V?', 'answer': 1})}}}"
    assert ragenv(["data", "qa", "--out", str(tmp_path / "out"), *sizes, files]) == 0
    [before], [after] = read(path), read(tmp_path / "out/train.jsonl")
    assert (after.id, after.accepted) == (before.id, before.accepted)
    assert after.messages == before.messages


@pytest.mark.parametrize(
    ("choices", "right", "wrong"),
    [
        (["5 km", "5 m"], ["5 m", "5 metres", "(B) 5 m", "B) 5 m", "B: 5 m"], ["5", "(A) 5 m"]),
        (["2/4", "1/2"], ["1/2", "**1 / 2**", "B"], ["2/4", "0.5"]),
        (["polish", "Polish"], ["Polish.", "b"], ["polish"]),
    ],
)
def test_a_reply_that_fits_a_wrong_choice_is_wrong(saved, choices, right, wrong):
    path = saved({"question": "Q?", "choices": choices, "answer": "B"})
    assert rewards(path, right + wrong) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("names", "answer"),
    [("abc", {"answer": "Rome"}), (["answer1", "answer2", "answer3"], {"correct": 3})],
)
def test_columns_that_may_be_choices_are_not_left_out_unasked(saved, names, answer):
    path = saved({"question": "Q?", **dict(zip(names, CITIES, strict=True)), **answer})
    with pytest.raises(UsageError, match="may be the question's choices"):
        read(path)
    assert read(path, choices=list(names))[0].question == LISTED
    assert read(path, choices=False)[0].question == "Q?"


def test_one_question_about_many_programs_needs_its_code(saved):
    rows = [{"question": "Output?", "code": f"print({n} + 1)", "answer": n + 1} for n in range(4)]
    with pytest.raises(UsageError, match="the task may be in code"):
        read(saved(*rows))
    assert read(saved(*rows), context="code")[0].question == "print(0 + 1)\n\nOutput?"


def test_a_heading_in_a_gold_reply_is_not_its_answer(saved):
    replies = ["#### Overview\nIt is Rome.", "#### Steps\nLook.\n#### Rome", "#### 7\nSo it is 7."]
    path = saved(*({"messages": chat(f"Q{n}?", reply)} for n, reply in enumerate(replies)))
    assert [problem.answer for problem in read(path)] == [replies[0], "Rome", "7"]
