"""Datasets with images, in the forms in which people have them."""

import base64
import gc
import io
import json
import shutil

import gymnasium as gym
import numpy as np
import PIL.Image
import pytest

from ragenv import UsageError, images
from ragenv.cli import main as ragenv
from ragenv.images import Image
from ragenv.rollout.contract import read_message
from ragenv.splits import SPLITS, text_id, using_split_version
from ragenv.tasks.parquet import write_parquet
from tests.pictures import noise, png, write_pictured

A, B = noise(0, 4, 4), noise(1, 4, 4)
BASE64 = A.to_base64()
DATA_URL = f"data:image/png;base64,{BASE64}"
ASK = {"type": "text", "text": "What?"}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data"
    (folder / "my pics").mkdir(parents=True)
    for name, seed in (("a.png", 0), ("my pics/a 1.png", 0), ("b.png", 1), ("../private.png", 2)):
        (folder / name).write_bytes(png(seed))
    return folder


def make(folder, *rows, **options):
    """The rows are in JSONL, or in Parquet if they have bytes."""
    rows = [{"answer": "1"} | row for row in rows]
    try:
        (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    except TypeError:
        write_parquet(path := folder / "rows.parquet", rows)
    return qa(path, **options)


def qa(dataset, **options):
    return gym.make("ragenv/QA-v0", dataset=dataset, **options).unwrapped


def shown(env, index=0):
    """The parts of the episode's opening, without empty texts."""
    observation, _ = env.reset(options={"index": index})
    if env.messages is None:
        return [observation]
    return [part for message in env.messages for part in read_message(message).parts if part]


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


def ids(dataset, split=None, **options):
    return [task.id for task in qa(dataset, split=split, **options).tasks.tasks]


FORMS = [
    {"question": "What?", "image": "a.png"},
    {"question": "What?", "Image Path": "my pics\\a 1.png"},
    {"question": "What?", "file_name": "./my pics/a 1.png"},
    {"question": "What?", "photo": "a.png"},
    {"question": "What?", "image": {"file_name": "a.png", "width": 4}},
    {"question": "What?", "images": ["a.png"]},
    {"question": "What?", "images": "['a.png']"},
    {"question": "What?", "image": DATA_URL},
    {"question": "What?", "image": base64.encodebytes(png(0)).decode()},
    {"question": "What?", "image": png(0)},
    {"question": "What?", "image": {"bytes": png(0), "path": "/gone/0.png"}},
    {"question": "What?", "image": str({"bytes": png(0), "path": None})},
    {"question": "What?", "image": {"bytes": None, "path": "a.png"}},
    {"question": "What?", "image": "gone.png", "decoded_image": {"bytes": png(0)}},
    {"problem": "<image>What?", "images": [{"bytes": png(0), "path": None}]},
    {"conversations": [{"from": "human", "value": "<image>What?"}], "image": "a.png"},
    {"prompt": chat(ASK), "image": "a.png"},
    {"prompt": chat({"type": "image", "text": None, "index": 0}, ASK), "images": ["a.png"]},
    {"prompt": chat({"type": "image", "image": "a.png"}, ASK), "image": "a.png"},
    {"messages": chat({"image": "a.png"}, ASK)},
    {"messages": chat({"type": "image_url", "image_url": {"url": DATA_URL, "detail": "low"}}, ASK)},
    {"messages": chat({"type": "input_image", "image_url": DATA_URL}, ASK)},
    {"messages": chat({"type": "image", "source": {"type": "base64", "data": BASE64}}, ASK)},
    {
        "prompt": [{"role": "user", "content": "<image>What?"}],
        "images": [{"image": "a.png"}],
        "reward_model": {"ground_truth": "1"},
        "extra_info": {"question": "<image>What?"},
    },
]


def test_every_form_gives_the_same_task(tmp_path):
    found = set()
    for number, row in enumerate(FORMS):
        (folder := tmp_path / str(number) / "my pics").mkdir(parents=True)
        for path in (folder / "a 1.png", folder.parent / "a.png"):
            path.write_bytes(png(0))
        env = make(folder.parent, row)
        assert shown(env) == [A, "What?"], row
        found.add(env.task.id)
    assert len(found) == 1


def test_the_first_observation_has_the_pixels(folder):
    env = make(folder, {"question": "<image> What?", "image": f"file://{folder}/a.png"})
    observation, _ = env.reset()
    assert observation["text"] == "What?" and np.array_equal(observation["image"], [A.pixels])
    assert observation in env.observation_space and env.step("1")[1] == 1


def test_an_image_may_come_twice(folder):
    env = make(folder, {"question": "Alike?", "images": ["a.png", "my pics/a 1.png"]})
    assert shown(env) == [A, A, "Alike?"] and len(env.task.copy_of_row()["task_images"]) == 2


def test_a_name_as_macos_spells_it(folder):
    (folder / "caf\u00e9.png").write_bytes(png(0))
    assert shown(make(folder, {"question": "What?", "image": "cafe\u0301.png"})) == [A, "What?"]


def test_a_spreadsheet(folder):
    text = "\ufeffquestion;images;answer\r\nOne?;my pics\\a 1.png;1\r\nNone?;;2\r\n"
    (folder / "rows.csv").write_text(text + 'Two?;"[""b.png"", ""a.png""]";3\r\n')
    env = qa(folder / "rows.csv")
    assert [shown(env, n) for n in range(3)] == [[A, "One?"], ["None?"], [B, A, "Two?"]]


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"question": "Is <image> like <image>?"}, ["Is ", A, " like ", B, "?"]),
        ({"question": "Which?", "choices": ["<image>", "<image> "], "answer": "A"}, ["Which?\nA. ", A, "\nB. ", B]),
        ({"prompt": chat(ASK, {"type": "image", "index": 1}, {"type": "image", "index": 0})}, ["What?", B, A]),
        ({"prompt": [*chat("<image>"), {"role": "assistant", "content": "Yes?"}, *chat("And <image>")]}, [A, "Yes?", "And ", B]),
    ],
)  # fmt: skip
def test_the_text_says_where_each_image_goes(folder, row, parts):
    assert shown(make(folder, row | {"images": ["a.png", "b.png"]})) == parts


def test_numbered_columns_and_named_ones(folder):
    row = {"question": "What?", "image_2": "b.png", "image_1": "a.png", "image_3": None}
    assert shown(make(folder, row)) == [A, B, "What?"]
    assert shown(make(folder, row, columns={"image": "image_2"})) == [B, "What?"]
    assert shown(make(folder, row, columns={"image": False})) == ["What?"]


def test_folders_and_saved_datasets_of_the_library(folder, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (folder / "metadata.csv").write_text("file_name,question,answer\nmy pics/a 1.png,What?,1\n")
    assert shown(qa(folder)) == shown(qa(folder / "metadata.csv")) == [A, "What?"]
    shutil.make_archive(tmp_path / "zipped/train", "zip", folder)
    assert shown(qa(tmp_path / "zipped")) == [A, "What?"]
    rows = datasets.Dataset.from_list([{"image": B.to_pillow(), "question": "What?", "answer": 1}])
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "rows.parquet")
    assert shown(qa(tmp_path / "saved")) == shown(qa(tmp_path / "rows.parquet")) == [B, "What?"]


def saved(kind, size=(64, 64)):
    file = io.BytesIO()
    noise(0, 64, 64).to_pillow().resize(size).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "gone.png is not in .*image_folder.*columns.image=false"),
        ({"image": {"bytes": None, "path": "gone"}}, "gone is not in"),
        ({"image": "zip://a.png::../private.png"}, "lies outside"),
        ({"image": "zip://a.png::a.png"}, "Cannot read a.png in .* not a zip file"),
        ({"image": "a\0.png"}, "is not a path"),
        ({"image": "https://example.invalid/a"}, "is a URL, and ragenv downloads no images"),
        ({"image": "data:image/png;base64,?"}, "not base64"),
        ({"image": [[0, 1], [1, 0]]}, "must be a path"),
        ({"image": saved("jpeg")[:-900]}, "damaged"),
        ({"image": saved("png")[:-900]}, "damaged"),
        ({"image": saved("gif")[:-900]}, "damaged"),
        ({"image": saved("tiff")}, "none of these formats"),
        ({"image": saved("png", (4097, 1))}, "4097 x 1"),
        ({"image": "a.png", "question": "<image><image>"}, "images is 1, but the text has places for 2"),
        ({"image": None, "question": "<image>"}, "images is 0, but the text has places for 1"),
        ({"image": "a.png", "question": chat(*[{"type": "image"}] * 2)}, "places for 2"),
        ({"question": [{"role": "system", "content": [{"image": "a.png"}]}, *chat(ASK)]}, "role system"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_image_is_refused_at_once_with_its_row(folder, row, message):
    if isinstance(row.get("image"), bytes):
        (folder / "bad.png").write_bytes(row["image"])
        row = {"image": "bad.png"}
    with pytest.raises(UsageError, match=f"line 2.*{message}"):
        make(folder, {"question": "Fine?", "image": "a.png"}, {"question": "What?"} | row)


@pytest.mark.parametrize(
    ("more", "columns", "expected"),
    [
        ({"chart": "a.png"}, "chart", [A]),
        ({"image": "a.png", "mask": png(1)}, "image,mask", [A, B]),
        ({"document": "a.png"}, "document", [A]),
        ({"A": "a.png", "B": "b.png", "answer": "A"}, "A,B", [A, B]),
    ],
)
def test_images_under_another_name_are_not_passed_over(folder, more, columns, expected):
    row = {"question": "What?"} | more
    with pytest.raises(UsageError, match=rf"There are images in .*columns\.image=\[{columns}\]"):
        make(folder, row)
    assert shown(make(folder, row, columns={"image": columns.split(",")})) == [*expected, "What?"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "scan.dcm"}, "none of these formats"),
        ({"image": "a"}, "The image a is not in"),
        ({"picture": "https://example.invalid/a"}, "is a URL"),
        ({"question": "<image>\nWhat?", "picture_id": 7}, "has <image> for an image"),
        ({"question": chat("What? <image>")}, "has <image> for an image"),
    ],
)
def test_a_dataset_that_is_about_images_is_never_played_blind(folder, row, message):
    (folder / "scan.dcm").write_bytes(bytes(200))
    row = {"question": "What?"} | row
    with pytest.raises(UsageError, match=rf"{message}.*columns\.image"):
        make(folder, row)
    assert not make(folder, row, columns={"image": False}).needs_vision


def test_an_images_file_needs_no_suffix(folder):
    (folder / "9f3a").write_bytes(png(0))
    assert shown(make(folder, {"question": "What?", "image": "9f3a"})) == [A, "What?"]


@pytest.mark.parametrize("part", [{"type": "image"}, {"type": "image", "image": "a.png"}])
def test_the_images_of_a_chat_can_be_left_out_too(folder, part):
    env = make(folder, {"prompt": chat(part, ASK), "image": "a.png"}, columns={"image": False})
    assert shown(env) == ["What?"] and not env.needs_vision


def test_only_a_named_folder_lets_a_dataset_reach_outside_its_own(folder, tmp_path):
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    (folder / "up").symlink_to(tmp_path)
    absolute = str(tmp_path / "private.png")
    for name in ("../private.png", "..\\private.png", absolute, f"file://{absolute}", "link.png", "up/private.png"):  # fmt: skip
        for row in ({"question": "What?", "image": name}, {"prompt": chat({"image": name}, ASK)}):
            with pytest.raises(UsageError, match=r"options\.image_folder"):
                make(folder, row)
            assert shown(make(folder, row, image_folder=tmp_path))[0] == noise(2, 4, 4)
    row = {"question": "What?", "image": "private.png"}
    assert shown(make(folder, row, image_folder=tmp_path))[0] == noise(2, 4, 4)


def test_a_download_in_the_hubs_cache_has_links_to_its_images(tmp_path):
    blobs, snapshot = tmp_path / "datasets--a--b/blobs", tmp_path / "datasets--a--b/snapshots/1"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    (blobs / "9f").write_bytes(png(0))
    (snapshot / "a.png").symlink_to("../../blobs/9f")
    assert shown(make(snapshot, {"question": "What?", "image": "a.png"})) == [A, "What?"]


def test_an_image_is_decoded_only_while_it_is_played(tmp_path):
    gc.collect()
    before = set(images._alive)
    dataset = write_pictured(tmp_path, 60)
    env = qa(dataset)
    assert not set(images._alive) - before
    for index in range(60):
        env.reset(options={"index": index})
    assert len(set(images._alive) - before) == 1
    (tmp_path / "30.png").write_bytes(png(99))
    with pytest.raises(UsageError, match=r"30\.png has changed"):
        env.reset(options={"index": 30})


def test_one_question_about_many_images_is_many_tasks(tmp_path, caplog):
    dataset = write_pictured(tmp_path, 100)
    train, val, test = (ids(dataset, split) for split in SPLITS)
    assert len({*train, *val, *test}) == 100 and min(len(val), len(test)) > 3
    lines = (tmp_path / "rows.jsonl").read_text().splitlines()
    (tmp_path / "held.jsonl").write_text("\n".join(lines[:10]))
    files = {"train": dataset, "val": None, "test": tmp_path / "held.jsonl"}
    assert len(ids(files, "train") + ids(files, "val")) == 90 and "10 of the tasks" in caplog.text


@pytest.mark.parametrize("options", [{}, {"user": lambda row, messages: None}])
def test_all_questions_about_one_image_share_a_split(tmp_path, options):
    rows = [
        {"question": f"What is at {place}?", "scenario": f"Ask {place}", "image": png(n)}
        for n in range(40)
        for place in range(4)
    ]
    splits = [make(tmp_path, *rows, split=split, **options).tasks.tasks for split in SPLITS]
    pictures = [{id for task in tasks for id in task.images} for tasks in splits]
    assert sum(map(len, pictures)) == 40
    assert len({task.id for tasks in splits for task in tasks}) == 160


@pytest.mark.parametrize(
    "more",
    [
        {"image": "swebench/sweb.eval.x86_64.django_1776_django-11099:latest"},
        {"image": "python:3.11", "file_name": "main.py", "logo": "gone.png"},
        {"image": "docker://python", "images": [], "audio": {"bytes": b"RIFF" + bytes(60)}},
        {"image": {"name": "python", "tag": 3}},
        {"image": "rows.jsonl", "file_name": "report.pdf"},
    ],
)
def test_a_column_that_is_only_called_image_changes_nothing(folder, more):
    env = make(folder, {"question": "What is <image> in SVG?"} | more)
    assert shown(env) == ["What is <image> in SVG?"] and not env.needs_vision
    assert env.task.id == text_id("What is <image> in SVG?")


def test_a_run_of_the_first_release_stays_without_its_images(folder):
    with using_split_version(1):
        env = make(folder, {"question": "What?", "image": "a.png"})
        marked = make(folder, {"question": "<image>What?", "image": "a.png"})
        in_chat = make(folder, {"prompt": chat({"image": "a.png"}, ASK)})
    assert shown(env) == ["What?"] and env.task.id == text_id("What?")
    assert shown(marked) == ["<image>What?"]
    assert shown(in_chat) == [A, "What?"]  # That release refused such a row.


def test_the_users_functions_get_the_images(folder):
    seen = {}

    def reward(data_source, solution_str, ground_truth, extra_info, messages):
        seen.update(row=extra_info, parts=messages[0]["content"])
        return 1

    def user(row, messages):
        seen.update(heard=messages[0]["content"], has=row["task_images"])

    env = make(folder, {"question": "What?", "image": "a.png"}, reward_function=reward, user=user)
    env.reset()
    env.step("1")
    [picture] = seen["row"]["task_images"]
    assert isinstance(picture, PIL.Image.Image) and Image.of(picture) == A == Image.of(*seen["has"])
    assert Image.from_base64(seen["parts"][0]["image_url"]["url"]) == A
    assert seen["parts"][1] == ASK and seen["row"]["image"] == "a.png"
    assert seen["heard"] == "[image]What?"


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_written_tasks_keep_their_images_and_ids(tmp_path, kind):
    dataset = write_pictured(tmp_path, 6, "Count <image> now.")
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write('{"question": "And 1 + 1?", "answer": 2}')
    files = f"options.dataset={{train: {dataset}, val: null, test: null}}"
    sizes = ["--train=7", "--val=0", "--test=0", f"--format={kind}", "--demonstrations"]
    assert ragenv(["data", "calculator", f"--out={tmp_path}/out", *sizes, files]) == 0
    before, after = qa(dataset), qa(tmp_path / f"out/train.{kind}")
    written = {task.id: n for n, task in enumerate(after.tasks.tasks)}
    assert len(written) > 3 and written.keys() <= set(ids(dataset))
    for index, task in enumerate(before.tasks.tasks):
        if task.id in written and task.images:
            start, *rest = shown(after, written[task.id])
            assert start.endswith("\nCount ") and rest == shown(before, index)[1:]
    for line in map(json.loads, (tmp_path / "out/demonstrations.jsonl").open()):
        if before.tasks.tasks[n := ids(dataset).index(line["task_id"])].images:
            _, image, _ = line["messages"][-2]["content"]
            assert Image.from_base64(image["image_url"]["url"]) == noise(n, 4, 4)
