"""The report, in a real browser."""

import contextlib
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from ragenv.cli import main
from ragenv.files.runs import write_vocabulary
from ragenv.rollout import write_episodes
from tests.runs import metrics, train
from tests.scripted import BARE, run, scripted_env

QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
]
NO_HOSTS = "--host-resolver-rules=MAP * ~NOTFOUND"
MARKUP = "</script><img src=x onerror=alert(1)><b>bold</b><!--"


@pytest.fixture
def show():
    """Opens a file, and afterwards checks that it asked for nothing and raised nothing."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    problems = []
    with contextlib.ExitStack() as stack:

        def show(path, width=1280):
            playwright = stack.enter_context(
                sync_playwright()
            )  # Only now: it takes the event loop.
            browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, NO_HOSTS])
            page = browser.new_page(viewport={"width": width, "height": 900})
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda found: problems.append(str(found)))
            page.on(
                "request",
                lambda request: request.url == path.as_uri() or problems.append(request.url),
            )
            page.goto(path.as_uri())
            return page

        yield show
    assert problems == []


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "run"
    easy = [
        "options.solution_length=[2,3]",
        "envs.sokoban.max_actions=4",
        "val.baselines=true",
        "val.groups=12",
    ]
    assert train(out, *easy, steps=3) == 0
    return out


@pytest.mark.parametrize("width", [1280, 375])
def test_a_run_can_be_explored(show, trained, width):
    page = show(trained / "report.html", width)
    page.wait_for_selector(".wide polygon")
    assert f"{metrics(trained)[-1]['val/success']:.1%}" in page.inner_text(".summary")
    assert "oracle 100%" in page.text_content(".wide svg")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.select_option("[name=Outcome]", "wrong")
    assert set(page.locator(".list .outcome").all_inner_texts()) == {"wrong"}
    assert page.locator(".board circle").count() == 2
    for _ in range(4):
        page.click("[name=next]")
    assert page.inner_text(".place") == "The end"
    page.select_option("[name=Step]", "Step 3, training")
    page.select_option("[name='Colour tokens by']", "advantage")
    assert float(page.get_attribute(".token", "title").removeprefix("advantage ")) != 0
    page.select_option("[name='Colour tokens by']", "mask")
    assert "Push the box" in page.inner_text(".masked")
    page.click(".group summary")
    page.click(".member >> nth=3")
    assert page.get_attribute(".list button >> nth=3", "aria-pressed") == "true"


def test_markup_stays_text_in_a_long_run_with_a_half_written_line(
    show, trained, tokenizer, tmp_path
):
    (episodes := tmp_path / "episodes").mkdir()
    write_vocabulary(episodes, tokenizer)
    played, *_ = run(
        tokenizer,
        [MARKUP + "<|im_end|>"],
        scripted_env(observations=[MARKUP]),
        context=BARE,
        groups=40,
    )
    for step in range(0, 1001, 20):
        write_episodes(episodes / f"val-{step:06d}.jsonl", played)
    line = metrics(trained)[-1]
    (tmp_path / "metrics.jsonl").write_text(
        "".join(json.dumps(line | {"step": n}) + "\n" for n in range(1001)) + '{"st'
    )
    (tmp_path / "warnings.jsonl").write_text(json.dumps({"step": 7, "text": MARKUP}) + "\n")
    assert main(["report", str(tmp_path)]) == 0
    page = show(tmp_path / "report.html")
    assert (
        page.inner_text(".reply").startswith(MARKUP) and page.inner_text(".observation") == MARKUP
    )
    assert (
        page.inner_text(".warning") == f"From step 7. {MARKUP}" and not page.locator("img").count()
    )
    assert "32 of these 40 episodes, and 8 of 51 saved batches" in page.inner_text(".sample")
    assert (tmp_path / "report.html").stat().st_size < 2 << 20


def test_an_evaluation_with_tools_beside_a_run(show, trained, tmp_path):
    assert (
        main(
            [
                "eval",
                "--env",
                "calculator",
                "--policy",
                "oracle",
                "--episodes",
                "5",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    assert main(["report", str(tmp_path), str(trained)]) == 0
    page = show(tmp_path / "report.html")
    assert page.locator(".summary").count() == 2 and page.inner_text(".result").isdigit()
    page.select_option("[name=From]", "run")
    assert page.locator(".board").count() == 1


def test_a_game_shows_each_seat_and_the_moves_of_both_sides(show, tmp_path):
    flags = ["--env", "tictactoe", "--policy", "random", "--episodes", "6", "--no-baselines"]
    assert main(["eval", *flags, "--out", str(tmp_path)]) == 0
    page = show(tmp_path / "report.html")
    assert page.locator(".seat").count() == 2 and page.locator(".part").count() == 4
    while page.is_enabled("[name=next]"):
        page.click("[name=next]")
    assert all(f"Player {seat}: [" in page.inner_text(".observation") for seat in (0, 1))


def test_another_folder_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "neither a run" in capsys.readouterr().err


def test_characters_that_span_tokens_are_shown_whole(show, tokenizer, tmp_path):
    (episodes := tmp_path / "episodes").mkdir()
    write_vocabulary(episodes, tokenizer)
    env = scripted_env(observations=["Où? í"])
    played, *_ = run(tokenizer, ["été 😀<|im_end|>"], env, context=BARE)
    write_episodes(episodes / "val-000000.jsonl", played)
    (tmp_path / "metrics.jsonl").write_text('{"step": 0}\n')
    assert main(["report", str(tmp_path)]) == 0
    page = show(tmp_path / "report.html")
    page.select_option("[name='Colour tokens by']", "mask")
    assert all(text in page.inner_text(".reply") for text in ("Où? í", "été 😀"))
