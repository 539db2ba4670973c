"""The usual names of a dataset's columns, and the settings that name others."""

from collections.abc import Iterable, Sequence
from typing import Literal

from ragenv.config.validation import Names, Settings
from ragenv.tasks.chats import CHAT_COLUMNS, SYSTEM_COLUMNS, gold_reply
from ragenv.tasks.choices import AnswerAs
from ragenv.tasks.tables import TableRow

VERL_ANSWER = "reward_model.ground_truth"
# Each inner tuple is a rank. A name counts only if the dataset has none of a higher rank.
QUESTIONS = (
    (
        "question.stem", "question", "problem", "prompt", *CHAT_COLUMNS, "instruction", "query",
        "problem_description", "problem_statement", "question_content", "question_stem",
    ),
    ("text", "input"),
    ("description", "skeleton"),
)  # fmt: skip
ANSWERS = (
    (VERL_ANSWER,),
    (
        "answer", "final_answer", "ground_truth", "expected_answer", "target", "answers",
        "golden_answers", "correct_answer", "answer_key",
    ),
    ("label", "solution", "output", "response", "completion", *CHAT_COLUMNS, "prompt"),
    ("answer_index", "answer_idx", "correct"),
)  # fmt: skip
CONTEXTS = (
    "context", "contexts", "passage", "passages", "paragraph", "paragraphs", "article", "story",
    "document", "documents", "background", "premise", "body", "table", "input", "starter_code",
)  # fmt: skip
CHOICES = ("choices", "options", "answer_choices", "endings", "question.choices")
ONE_CHOICE = ("option", "choice", "op", "answer", "")  # As in option_a, choice1 and a bare A.
SOLUTIONS = (
    "canonical_solution", "solution", "code", "extra_info.solution", "extra_info.answer",
    "solution_code", "reference_solution", "solutions", "completion",
)  # fmt: skip
TEST_COLUMNS = (
    "extra_info.inputs_outputs", "inputs_outputs", "input_output", "extra_info.test_cases",
    "test_cases", "test_list", "tests", "test", "test_code",
)  # fmt: skip
SCENARIOS = ("scenario", "user_scenario", "extra_info.scenario")
# Columns that are read though they have no role: those that go with tests, and those of any row.
WITH_TESTS = ("entry_point", "test_setup_code", "test_imports", "prompt")
WITH_ANY = ("data_source", "extra_info")
USUAL = {
    "question": sum(QUESTIONS, ()),
    "context": CONTEXTS,
    "choices": CHOICES,
    "system": SYSTEM_COLUMNS,
    "answer": sum(ANSWERS, ()),
    "solution": SOLUTIONS,
    "tests": TEST_COLUMNS,
}
# These decide the splits of an agent's tasks and of stored runs, so the list must never change.
_GUESSED_QUESTIONS = (
    "question",
    "problem",
    "prompt",
    "messages",
    "instruction",
    "query",
    "text",
    "input",
)
_ROWS_TO_GUESS_FROM = 100


class Columns(Settings):
    question: str | None = None
    """This column holds the question, as text or as chat messages. By default it is `question`,
    `problem`, `prompt` or a similar name."""
    context: Names | Literal[False] | None = None
    """This column, or each of a list, holds a passage that is shown with the question. By default
    they are `context`, `passage`, `input` and similar names. With `false`, none is shown."""
    choices: Names | Literal[False] | None = None
    """This column holds the choices of a multiple-choice question, or each of a list holds one. By
    default it is `choices`, `options`, or `A`, `B`, `C` and so on. With `false`, none are shown."""
    image: Names | Literal[False] | None = None
    """This column, or each of a list, holds the row's images. By default it is `image`, `images`,
    `file_name` or a similar name, if its cells are images. With `false`, none is shown."""
    system: str | Literal[False] | None = None
    """This column holds a system prompt. By default it is `system` or `system_prompt`. With `false`,
    none is shown."""
    answer: str | None = None
    """This column holds the right answer, and `a.b` means the field `b` inside the column `a`. By
    default it is `reward_model.ground_truth`, `answer` or a similar name."""
    answer_as: AnswerAs | None = None
    """How the answer names one of the choices. It is needed only if the rows fit several of these."""
    prefill: bool | None = None
    """Whether the assistant's message that ends a chat is shown, as the start of the reply. By
    default it is shown only if all rows end in the same one, and that gives no answer away."""
    solution: str | None = None
    """This column holds a worked solution or a reference program, which the oracle plays."""
    tests: str | None = None
    """This column holds a program's tests: asserts, a `check` function, or inputs and outputs."""
    scenario: str | None = None
    """This column holds what QA's simulated user is told, and the model never sees. By default it is
    `scenario` or `user_scenario`."""

    def names(self) -> list[str]:
        """Every name under which a column may be found."""
        names = [self.scenario] if self.scenario else list(SCENARIOS)
        names += self.image or ()
        for role, usual in USUAL.items():
            given = getattr(self, role)
            names += [given] if isinstance(given, str) else given or usual
        return names


def guess_column(role: Literal["question", "answer"], rows: Sequence[TableRow]) -> str | None:
    """The first column with a usual name for this role. Grading uses the stricter `find_layout`."""
    rows = rows[:_ROWS_TO_GUESS_FROM]
    if role == "question":
        names: Iterable[str] = _GUESSED_QUESTIONS
    else:
        names = (name for name in USUAL[role] if may_be_answer(name, rows))
    return next((name for name in names if any(row.find(name) is not None for row in rows)), None)


def may_be_answer(column: str, rows: Sequence[TableRow]) -> bool:
    """A column of questions holds answers too only if its chats end in the assistant's reply."""
    if column not in QUESTIONS[0]:
        return True
    return any(gold_reply(row.find(column), row) is not None for row in rows)
