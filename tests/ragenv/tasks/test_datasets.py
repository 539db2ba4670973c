import gzip
import json

import datasets
import gymnasium as gym
import pyarrow
import pytest
from pyarrow import parquet

from ragenv import UsageError
from ragenv.tasks.columns import Columns
from ragenv.tasks.parquet import read_parquet, write_parquet
from ragenv.tasks.problems import problems
from ragenv.tasks.tables import read_table
from tests.servers import hub_files, python_on_hub, stand_in

PAIRS = [("Zoë has 3, then\n4 more; how many?", "7"), ("None?", "0"), ("Bond?", "007")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
CSV = 'question,answer\n"Zoë has 3, then\n4 more; how many?",7\nNone?,0\nBond?,007\n'
FILES = {
    "a.jsonl": LINES,
    "blank.jsonl": f"\n{LINES}\n\n{{}}\n",
    "numbers.jsonl": LINES.replace('"7"', "7.0").replace('"0"', "0"),
    "names.JSONL": LINES.replace("question", "Problem").replace("answer", "Final Answer"),
    "lines.json": LINES,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "a.csv": CSV,
    "semicolons.csv": CSV.replace("n,a", "n;a").replace('",', '";').replace("?,", "?;"),
    "excel.csv": "sep=,\n" + CSV,
    "titled.csv": "My sums\n,\n" + CSV.replace("question,answer", " Question , ANSWER") + ",\n\n",
    "a.tsv": CSV.replace("n,a", "n\ta").replace('",', '"\t').replace("?,", "?\t"),
}


def read(name, needs="answer", **columns):
    chosen = Columns(**columns)
    return problems(read_table(str(name), chosen.names()), chosen, needs, None).all


def pairs(name, **columns):
    return [(problem.question, problem.answer) for problem in read(name, **columns)]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline", "suffix"),
    [
        ("utf-8", "\n", ""),
        ("utf-8-sig", "\r\n", ""),
        ("utf-16", "\r\n", ""),
        ("utf-8", "\r", ".gz"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, encoding, newline, suffix):
    data = FILES[name].replace("\n", newline).encode(encoding)
    (path := tmp_path / f"my {name}{suffix}").write_bytes(gzip.compress(data) if suffix else data)
    assert pairs(path) == PAIRS


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", f'{LINES}\n{{"question": "?"}}', "a.jsonl, line 4 has no answer"),
        ("a.jsonl", f'{LINES}\n\n{{"question": ', "line 5 is not JSON"),
        ("a.jsonl", f"{LINES}\n[1]", "line 4 is not an object"),
        ("a.jsonl", '{"q": 1, "a": 2}', "columns: q, a. Name one with columns.question"),
        ("a.jsonl", '{"prompt": [{"role": "user"}], "answer": 1}', "line 1: message 1 must"),
        ("a.csv", CSV + "Three, or four?,4\n", "line 6 has 3 cells"),
        ("a.csv", CSV + "Empty?,\n", "line 6 has no answer"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.csv", 'question,answer\nq1,"4\nq2,5\n', "line 2: a quote is not closed"),
        ("a.csv", "question,answer,label\nq1,4,easy\nq2,,easy", "line 3 has no answer"),
        ("a.csv", "question,answer\nq1,#DIV/0!", "so the row has no answer"),
        ("a.csv", "question,answer\nq1,1\nq2,n/a", "line 3: .* so the row has no answer"),
        ("a.jsonl", '{"question": "?", "answer": NaN}', "line 1 has no answer"),
        ("a.jsonl", '{"question": "?", "answer": Infinity}', "so the row has no answer"),
        (
            "a.jsonl",
            '{"prompt": [{"role": "user", "content": ""}], "answer": 1}',
            "has no question",
        ),
        ("a.jsonl", '{"question": "\\ud83d?", "answer": 1}', "line 1: .* surrogate"),
        ("a.csv", "question,answer\nq1,(3.25)", "could be a negative number"),
        ("a.csv", "question,answer\nq1,3.25-", "could be a negative number"),
        ("a.csv", 'question,answer\nq1,"1250,5"\nq2,7', "line 2: .* decimal number or a list"),
        ("a.tsv", "question\tanswer\nq1\t3,5\nq2\t1,250", "line 3: .* thousands or a fraction"),
        ("a.csv", "question;answer\nq1;12.500", "thousands or a fraction"),
        ("a.parquet", "text", "Cannot read"),
        ("a.xlsx", "text", "Cannot read .* as a workbook"),
        ("a.ods", "text", "must end in"),
    ],
)
def test_a_bad_row_is_named_by_file_and_row(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(UsageError, match=cause):
        read(tmp_path / name)


def test_decimal_commas_and_alpaca_inputs(tmp_path):
    (tmp_path / "a.csv").write_text(
        "instruction;input;output\nAdd;1 and 2.5;3,5\nB;;1.234.567,5\nC;;0.125"
    )
    assert [(problem.question, problem.accepted) for problem in read(tmp_path / "a.csv")] == [
        ("Add\n1 and 2.5", ("3,5", "3.5")),
        ("B", ("1.234.567,5", "1234567.5")),
        ("C", ("0.125",)),
    ]


def test_tests_that_check_nothing_are_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"prompt": "?", "test": "def check(f):\n    assert f()"})
    )
    with pytest.raises(UsageError, match="line 1: a test checks nothing"):
        read(tmp_path / "a.jsonl", "tests")


def test_other_columns_can_be_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"q": "?", "gold": {"value": 0}, "answer": 5}')
    assert pairs(tmp_path / "a.jsonl", question="q", answer="gold.value") == [("?", "0")]


SWITCHES = [{}, {"calculator": {"digits": 3}}, {"python": {"seconds": 2}}]


def test_our_parquet_files_round_trip_exactly(tmp_path):
    rows = [
        {"answer": answer, "extra_info": {"tools_kwargs": switches}, "same": {"n": [1]}}
        for answer, switches in zip(["007", 0, None], SWITCHES, strict=True)
    ]
    rows[2]["late"] = 1.0
    write_parquet(tmp_path / "a.parquet", rows)
    assert json.dumps(read_parquet(tmp_path / "a.parquet"), sort_keys=True) == json.dumps(
        rows, sort_keys=True
    )
    assert parquet.read_table(tmp_path / "a.parquet")["same"].to_pylist() == [{"n": [1]}] * 3


def test_a_foreign_parquet_file(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "?"}]
    rows = [
        {"prompt": chat, "reward_model": {"ground_truth": 0}, "extra_info": {"tools_kwargs": each}}
        for each in SWITCHES
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = read(tmp_path / "a.parquet")
    assert [problem.tools_kwargs for problem in found] == SWITCHES
    assert (list(found[0].messages), found[0].answer) == (chat, "0")


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": ["assert f(2) == 4"], "test_setup_code": ""},
        {"test": "def check(g):\n    assert g(2) == 4", "entry_point": "f"},
        {
            "extra_info": {
                "inputs_outputs": '{"inputs": ["2"], "outputs": ["4"]}',
                "test_cases": None,
            }
        },
        {"input_output": '{"inputs": [[2]], "outputs": [[4]], "fn_name": "f"}'},
        {"test": "def test_it():\n    assert f(2) == 4"},
        {
            "test": "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(2), 4)\nif __name__ == '__main__': unittest.main()"
        },
        {"tests": [{"input": 2, "output": 4}]},
    ],
)
def test_the_usual_forms_of_tests(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Double it.", **row}))
    env = gym.make("ragenv/CodeSandbox-v0", dataset=tmp_path / "a.jsonl")
    for factor, reward in ((2, 1), (3, 0)):
        env.reset()
        program = f"f = lambda x: {factor} * x\nif __name__ == '__main__': print(f(int(input())))"
        assert env.step(f"```python\n{program}\n```")[1] == reward


def test_datasets_of_the_library(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "saved")
    assert pairs(f"{tmp_path}/saved@test") == PAIRS[1:2]
    with pytest.raises(UsageError, match="splits train, test"):
        read(tmp_path / "saved")
    with pytest.raises(UsageError, match="neither a file nor a hub name"):
        read(tmp_path / "missing")


def test_a_repository_with_configurations_and_a_file_on_the_hub(tmp_path):
    (tmp_path / "repo/main").mkdir(parents=True)
    write_parquet(tmp_path / "repo/main/test-0.parquet", ROWS)
    card = "configs:\n- config_name: main\n  data_files:\n  - {split: test, path: main/test-*}"
    (tmp_path / "repo/README.md").write_text(f"---\n{card}\n---\n")
    code = "import sys, ragenv.tasks.tables as t; print([len(t.read_table(n).rows) for n in sys.argv[1:]])"
    names = [f"{tmp_path}/repo:main@test", "hf://me/sums/main/test-0.parquet"]
    names += [f"hf://datasets/me/sums@{tag}/main/test-0.parquet" for tag in ("v1", "refs/pr/3")]
    files, asked = hub_files(tmp_path / "repo"), set()

    def answer(method, path, headers, body):
        asked.add(path.split("/")[5])
        return files(method, path.replace("%2F", "-"), headers, body)

    with stand_in(answer) as url:
        done = python_on_hub(url, tmp_path / "home", "-c", code, *names)
    assert done.stdout == "[3, 3, 3, 3]\n", done.stderr
    assert asked == {"main", "v1", "refs%2Fpr%2F3"}


def test_joined_files_with_byte_order_marks(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes('{"question": "q"}\n'.encode("utf-8-sig") * 2)
    assert len(read_table(str(path)).rows) == 2
