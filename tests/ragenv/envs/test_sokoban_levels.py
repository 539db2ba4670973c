import gymnasium as gym
import pytest

from ragenv import UsageError
from ragenv.envs.sokoban.levels import read_levels

FIRST = ["#####", "#@$.#", "#####"]
SECOND = ["########", "###  ###", "# $ *+ #", "########"]
COLLECTION = """\
Title: Two rooms by Zoë
##########################
# Notes for level #1
; 1
#####
#@$.#  ; the easy one
#####
Author: nobody

# 2
  --####
  ###__###
  #-$ *+ #
  ########
"""


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "my levels.sok"
    path.write_bytes(text.encode(encoding))
    return [board.rows() for board in read_levels(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \t\n"])
def test_titles_comments_ragged_rows_and_floor_characters(tmp_path, encoding, newline):
    text = COLLECTION.replace("\n", newline)
    assert read(tmp_path, text, encoding) == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("#####\n#@$?.#\n#####", r"line 3, column 4: '\?'"),
        ("#####\n#@$x.#\n#####", "line 3, column 4: 'x'"),
        ("######\n#@xx.#\n######", "line 3, column 3: 'x'"),
        ("######\n#PX O#\n######", "line 3, column 2: 'P'"),
        ("5#|#@$.#|99(99(99#))#", "line 2: the level is larger"),
        ("#####\n# $.#\n#####", "line 2: the level has 0 players"),
        ("######\n#@@$.#\n######", "line 2: the level has 2 players"),
        ("######\n#@$$.#\n######", "line 2: the level has 2 boxes and 1 targets"),
        ("#####\n#@ *#\n#####", "line 2: the level is already solved"),
        ("######\n#@$ .#\n### ##", "line 4: the wall around the level has a gap"),
        ("######\n#@$#.#\n######", "line 2: a box or target is walled off"),
        ("#@$.#", "line 2: the wall"),
        ("no level here", "holds no Sokoban level"),
        ("#" * 200 + "\n#@$.#\n#####", "line 2: the level is larger"),
    ],
)
def test_a_malformed_level_is_named_by_its_line(tmp_path, rows, cause):
    with pytest.raises(UsageError, match=f"my levels.sok.*{cause}"):
        read(tmp_path, f"; title\n{rows}\n")


@pytest.mark.parametrize("title", ["#1.", "# A", "# 1/50", "#\n#\n", "## Level one ##"])
def test_a_title_may_stand_right_above_its_level(tmp_path, title):
    assert read(tmp_path, "\n".join([title, *FIRST])) == [FIRST]


def test_a_binary_file_is_refused(tmp_path):
    with pytest.raises(UsageError, match="not a text file"):
        read(tmp_path, "\0\1\2")


def test_a_file_is_used_whole_or_by_split(tmp_path):
    path = tmp_path / "corridors.txt"
    corridors = [f"#@${' ' * length}.#" for length in range(60)]
    path.write_text("\n\n".join(f"{'#' * len(c)}\n{c}\n{'#' * len(c)}" for c in corridors))

    def tasks(**options):
        env = gym.make("ragenv/Sokoban-v0", levels=path, **options)
        return {env.reset(seed=seed)[1]["task_id"] for seed in range(60)}

    parts = [tasks(split=split) for split in ("train", "val", "test")]
    assert sum(map(len, parts)) == 60
    assert set().union(*parts) == tasks()
    env = gym.make("ragenv/Sokoban-v0", levels=path)
    env.reset(options={"index": 7})
    assert env.unwrapped.solve() == ["Right"] * 8
    with pytest.raises(UsageError, match="numbered 0 to 59"):
        env.reset(options={"index": 60})


def test_an_empty_split_is_refused(level):
    with pytest.raises(UsageError, match="None of the 1 tasks"):
        for split in ("train", "val"):
            gym.make("ragenv/Sokoban-v0", levels=level["levels"], split=split)


@pytest.mark.parametrize(
    "text",
    ["7#|#@$2-.#|7#", "7#\n#@$2 .#\n7#", "7#|#@$2(-).#|\n7#", "7#|#@$2-.#|7#\n7#|#@$--.#|7#"],
)
def test_run_length_encoding(tmp_path, text):
    assert read(tmp_path, text) == [["#######", "#@$  .#", "#######"]] * text.count("@")
