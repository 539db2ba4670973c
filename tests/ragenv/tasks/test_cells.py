"""A cell is data: it is read as it was saved, or refused with its place."""

import datetime
import decimal
import gzip
import tracemalloc

import datasets
import gymnasium as gym
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from ragenv import UsageError
from ragenv.files.text import read_text


def tasks(path):
    env = gym.make("ragenv/Calculator-v0", dataset=path).unwrapped
    return [(task.question, task.answer) for task in env.tasks.tasks]


def reward(path, answer):
    env = gym.make("ragenv/Calculator-v0", dataset=path)
    env.reset(options={"index": 0})
    return env.step(f"\\boxed{{{answer}}}")[1]


@pytest.fixture
def saved(tmp_path):
    def saved(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return saved


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [
        ("3,4", ["3,4", "3, 4", "3.4"], ["34", "4,3"]),
        ("0,125", ["0,125", "1/8"], ["125"]),
        ("1.234,5 kg", ["1.234,5 kg", "1234.5"], ["1.234"]),
    ],
)
def test_a_cells_own_spelling_wins_and_so_does_a_decimal_comma(saved, cell, right, wrong):
    path = saved("a.csv", f"question;answer;note\n1,5;{cell};12.500\n")
    assert tasks(path) == [("1,5", cell)]
    assert [reward(path, answer) for answer in right + wrong] == [1] * len(right) + [0] * len(wrong)


def test_a_pair_has_no_decimal_comma(saved):
    assert reward(saved("a.csv", "question;answer\nQ?;(3,4)"), "(3.4)") == 0


def test_lists_in_a_csv_file(saved):
    assert reward(saved("a.csv", 'question,answer\nQ?,"[""Paris"", ""Lyon""]"'), "Lyon") == 1
    with pytest.raises(UsageError, match=r"line 2: .* as Python prints it"):
        tasks(saved("b.csv", "question,answer\nQ?,\"['Paris', 'Lyon']\""))


def test_a_row_of_known_words_is_not_the_header(saved):
    text = "question,answer,kind,field\nA?,1,a,b\nB?,label,text,code\n"
    assert tasks(saved("a.csv", f"{text}\ufeff{text}")) == [("A?", "1"), ("B?", "label")] * 2


def test_a_markdown_fence_around_a_table_is_no_row(saved):
    text = 'question,answer\n"Run:\n```\n1+1\n```\n",2\n'
    assert tasks(saved("a.csv", f"```csv\n{text}```\n")) == tasks(saved("b.csv", text))


def test_numbers_in_a_tsv_file(saved):
    assert reward(saved("a.tsv", "question\tanswer\nQ?\t3,5"), "3.5") == 1
    path = saved("b.tsv", "question\tanswer\nQ?\t1,250")
    assert (reward(path, "1250"), reward(path, "1.25")) == (1, 0)


@pytest.mark.parametrize("label", ["Summe", "Subtotal", "Total (3 questions)", "合计", ""])
@pytest.mark.parametrize("after", ["", "D?;4\n"])
def test_a_total_is_known_by_its_sum_and_not_by_its_words(saved, label, after):
    rows = "question;answer\nA?;1,5\nB?;2\nC?;10\n"
    with pytest.raises(UsageError, match="line 5 has no question"):
        tasks(saved("a.csv", f"{rows}{label};13,5\n{after}"))


def test_every_subtotal_is_named(saved):
    text = "question,answer\nA?,2\nB?,3\nPart,5\nC?,8\nD?,1\nPart,9\nAll,14\n"
    with pytest.raises(UsageError, match=r"line 4 has no question.* line 7, line 8\."):
        tasks(saved("a.csv", text))


def test_a_last_sum_is_a_task(saved):
    assert len(tasks(saved("a.csv", "question,answer\n1+0,1\n1+1,2\n1+2,3\n2+2,4\n5+5,10"))) == 5


def test_a_task_may_be_called_total_or_equal_a_sum(saved):
    text = "question,answer\n1+1,2\n2+2,4\n3+3,6\nA dozen?,12\nTotal,5\n"
    assert len(tasks(saved("a.csv", text))) == 5


def test_quotes_in_a_tsv_file(saved):
    rows = [('"Big" sums: 1+1?', "2"), ("2+2?", "4"), ('Half of 12"', "6")]
    lines = "question\tanswer\n" + "".join(f"{question}\t{answer}\n" for question, answer in rows)
    assert tasks(saved("a.tsv", lines)) == rows
    assert tasks(saved("c.tsv", 'id\tquestion\tanswer\n7\t"a\nb"\t1\n')) == [("a\nb", "1")]
    with pytest.raises(UsageError, match="line 2: a quote opens here"):
        tasks(saved("b.tsv", lines.replace('"Big"', '"Big')))


def test_code_in_a_cell_keeps_its_indent(saved):
    path = saved("a.csv", 'question,answer\n"    if a:\n        b\n",1\n')
    assert tasks(path) == [("    if a:\n        b\n", "1")]


@pytest.mark.parametrize(
    ("value", "kind", "answer"),
    [
        (0.1, pyarrow.float32(), "0.1"),
        ([0.1], pyarrow.list_(pyarrow.float32()), "0.1"),
        (0.1, pyarrow.float16(), "0.1"),
        (2.0**27, pyarrow.float32(), "134217728"),
        (1e23, pyarrow.float64(), "1" + "0" * 23),
        (decimal.Decimal("0.00000010"), pyarrow.decimal128(10, 8), "0.00000010"),
        ("Zoë".encode(), pyarrow.binary(), "Zoë"),
        (datetime.datetime(2024, 3, 4), pyarrow.timestamp("s"), "2024-03-04"),
        ("7", pyarrow.dictionary(pyarrow.int8(), pyarrow.string()), "7"),
    ],
)
def test_the_types_of_a_parquet_column(tmp_path, value, kind, answer):
    table = pyarrow.table({"question": ["Q?"], "answer": pyarrow.array([value], kind)})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert tasks(tmp_path / "a.parquet") == [("Q?", answer)]


def test_float32_inside_an_object_and_through_the_datasets_library(tmp_path):
    kind = pyarrow.struct({"ground_truth": pyarrow.float32()})
    truths = pyarrow.array([{"ground_truth": 0.1}], kind)
    rows = datasets.Dataset(pyarrow.table({"question": ["Q?"], "reward_model": truths}))
    rows.save_to_disk(tmp_path / "saved")
    assert reward(tmp_path / "saved", "0.1") == 1


@pytest.mark.parametrize(
    "top",
    [
        "question,answer,pass@1",
        "Sums, week one\n\nquestion,answer,pass@1",
        "Made by,me,today\nQuestion\nquestion,answer,% right",
    ],
)
def test_the_header_is_the_row_with_known_names(saved, top):
    path = saved("a.csv", f"{top}\nCapital of France,Paris,high\nTwo and two,four,low\n")
    assert tasks(path) == [("Capital of France", "Paris"), ("Two and two", "four")]


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["These are notes, and no tasks"])
    sheet = book.create_sheet("Sums")
    for row in (["My sums"], [], ["Question", "Answer"], ["A?", 0.1], ["B?", "007"], ["C?", 0.25]):
        sheet.append(row)
    sheet["B6"].number_format = "0%"
    book.save(path := tmp_path / "a.xlsx")
    assert tasks(path) == [("A?", "0.1"), ("B?", "007"), ("C?", "25%")]

    sheet["B4"] = "=1+1"
    book.save(path := tmp_path / "formula.xlsx")
    with pytest.raises(UsageError, match="row 4: a formula has no saved result"):
        tasks(path)

    sheet["B4"] = 2
    more = book.create_sheet("More")
    for row in (["question", "answer"], ["D?", 4], ["E?", "#DIV/0!"]):
        more.append(row)
    book.save(path := tmp_path / "b.xlsx")
    assert len(tasks(f"{path}@Sums")) == 3
    with pytest.raises(UsageError, match="has the sheets Sheet, Sums, More"):
        tasks(path)
    with pytest.raises(UsageError, match="sheet More, row 3: the answer '#DIV/0!'"):
        tasks(f"{path}@More")


def workbook(path, answer, number_format="General"):
    book = openpyxl.Workbook()
    for row in (["question", "answer", "weight"], ["Q?", answer, 2 / 3]):
        book.active.append(row)
    book.active["B2"].number_format = number_format
    book.active["C2"].number_format = "0.0"  # Rounded, but in a column that is not used.
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("value", "number_format", "right"),
    [
        ("1250,5", "General", "1250.5"),
        (1.125, "General", "1.125"),
        (1 / 3, "General", "1/3"),
        (1 / 3, "# ?/?", "1/3"),
        (0.1 + 0.2, "0.00", "0.3"),
        (-1250.5, '#,##0.00 "kg";(#,##0.00)', "-1250.5"),
        (1250, "[$-409]0.00E+00", "1250"),
        (datetime.datetime(2024, 1, 2), "dd.mm.yyyy", "2024-01-02"),
    ],
)
def test_a_workbooks_cell_that_shows_what_it_holds(tmp_path, value, number_format, right):
    assert reward(workbook(tmp_path / "a.xlsx", value, number_format), right) == 1


@pytest.mark.parametrize(
    ("value", "number_format", "cause"),
    [
        (1 / 3, "0.00", "holds 0.3333.* but shows 0.33"),
        (1 / 3, "0%", "holds 33.333.*% but shows 33%"),
        (2_500_000, '0.0,,"M"', "holds 2500000 but shows 2.5"),
        (datetime.datetime(2024, 1, 2), "d-mmm", "shows only a part of that date"),
        ("(3.25)", "General", "could be a negative number"),
    ],
)
def test_a_workbooks_cell_with_two_readings_is_refused(tmp_path, value, number_format, cause):
    with pytest.raises(UsageError, match=f"row 2: .*{cause}"):
        tasks(workbook(tmp_path / "a.xlsx", value, number_format))


def test_cells_beyond_the_header_are_never_looked_at(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "a.xlsx", 7))
    book.active["XFD1"].number_format = "0.0"
    book.active["XFD2"] = (
        "=1+1"  # It has no saved result, which is an error in a cell that is read.
    )
    book.save(path)
    assert tasks(path) == [("Q?", "7")]


def test_bytes_that_are_no_text_are_refused(tmp_path):
    table = pyarrow.table({"question": ["Zoë?".encode("cp1252")], "answer": [1]})
    parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UsageError, match=r"row 1: .* is not valid UTF-8"):
        tasks(tmp_path / "a.parquet")


def test_a_file_past_the_limit_is_refused_without_being_held(tmp_path, saved):
    with (huge := tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(5 << 30)
    packed = saved("a.txt.gz", gzip.compress(bytes(1 << 20)) * 65)
    tracemalloc.start()
    with pytest.raises(UsageError, match=r"larger than 4,?096 MiB"):
        tasks(huge)
    with pytest.raises(UsageError, match="larger than 64 MiB"):
        read_text(packed)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20


@pytest.mark.parametrize(
    ("value", "code"),
    [
        (datetime.timedelta(hours=26), "[h]:mm"),
        (datetime.time(15, 30), "h:mm AM/PM"),
        (datetime.time(0, 3, 30), "mm:ss"),
    ],
)
def test_a_time_that_is_shown_in_another_form_is_refused(tmp_path, value, code):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    book.active.append(["When?", value])
    book.active["B2"].number_format = code
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UsageError, match=r"row 2: .* in another form"):
        tasks(tmp_path / "a.xlsx")
