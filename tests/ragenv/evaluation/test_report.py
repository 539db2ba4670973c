"""The report, in a real browser."""

import contextlib
import functools
import itertools
import json
import shutil
import threading
from pathlib import Path

import gymnasium
import pytest
from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import ragenv
from ragenv.cli import main
from ragenv.config import EnvSettings
from ragenv.evaluation import report
from ragenv.evaluation.report import live_report, write_report
from ragenv.files.runs import write_vocabulary
from ragenv.images import Image
from ragenv.rollout import read_episodes, write_episodes
from ragenv.runtime.threads import start_thread
from tests import scripted
from tests.camera import Camera
from tests.own_agents import END
from tests.pictures import noise
from tests.ragenv.rollout import test_history
from tests.ragenv.rollout.test_image_prompts import TOKENIZER, RowTokens
from tests.runs import metrics, train
from tests.scripted import BARE, scripted_env
from tests.written_runs import write_run, write_seeds

QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
]
NO_HOSTS = "--host-resolver-rules=MAP * ~NOTFOUND"
MARKUP = "</script><img src=x onerror=alert(1)><b>bold</b><!--"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, NO_HOSTS])


@pytest.fixture
def show(browser):
    """Opens a file, and afterwards checks that it asked for nothing and raised nothing."""
    problems = []
    with contextlib.ExitStack() as stack:

        def show(path, width=1280, with_clock=False):
            page = browser.new_page(viewport={"width": width, "height": 900}, has_touch=True)
            stack.callback(page.close)
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda found: problems.append(str(found)))
            page.on(
                "request",
                lambda request: request.url == path.as_uri() or problems.append(request.url),
            )
            if with_clock:
                page.clock.install()
            page.goto(path.as_uri())
            return page

        yield show
    assert problems == []


def run(*args, **keywords):
    """Play scripted episodes in another thread, since Playwright has this one's event loop."""
    return start_thread(functools.partial(scripted.run, *args, **keywords)).result()


def texts(page, selector):
    page.wait_for_selector(selector, state="attached")
    return page.locator(selector).all_text_contents()


def middle_of(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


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
    assert page.inner_text(".ending") == "The episode was not won. It used all of its actions."
    page.select_option("[name=Step]", "Step 3, training")
    page.select_option("[name='Colour tokens by']", "advantage")
    assert float(page.get_attribute(".token", "title").removeprefix("advantage ")) != 0
    assert "green tokens likelier" in page.inner_text(".legend")
    page.tap(".token")
    assert page.inner_text(".value").endswith(page.get_attribute(".token", "title"))
    page.click(".prompt summary")
    assert "Actions: Up, Down, Left, Right." in page.inner_text(".prompt pre")
    assert "Model tiny" in page.inner_text(".facts") and "Recipe " in page.inner_text(".facts")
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


def run_with_images(folder, env, replies, steps=(0,), **keywords):
    """The page of a run that played these episodes at each of the steps."""
    played, *_ = run(TOKENIZER, replies, env, image_tokens=RowTokens(), **keywords)
    write_run(folder, [1, 0], logged={"time/step": [1, 1]})
    write_vocabulary(folder / "episodes", TOKENIZER)
    for step in steps:
        write_episodes(folder / f"episodes/train-{step + 100:06d}.jsonl", played)
    return write_report([folder])


def images(page, selector):
    """The images in these elements, once the browser has decoded them."""
    decoded = "all => Promise.all(all.map(each => each.decode().then(() => each.src)))"
    return list(map(Image.from_base64, page.eval_on_selector_all(f"{selector} img", decoded)))


def test_images_stand_where_their_names_do_and_written_names_stay_text(show, tmp_path):
    a, b = noise(1), noise(2)
    observations = [
        {"text": f"{a} and {b}", "image": a.pixels},
        f"{a}",
        {"text": "", "image": [b.pixels, a.pixels]},
    ]
    env = scripted_env(observations=observations, rewards=(0.0, 1.0))
    path = run_with_images(tmp_path / "run", env, [f"{a}{END}"], steps=(0, 1), context=BARE)
    assert path.read_text().count("data:image/png") == 2
    page = show(path, width=375)
    page.click("[name='all turns']")
    assert texts(page, ".observation") == [f"{a} and {b}\n", f"{a}", "\n"]
    assert images(page, ".observation") == images(page, "main") == [a, b, a]
    assert page.get_attribute("img >> nth=0", "class") == "enlarged"
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.click(".prompt summary >> nth=1")
    assert page.inner_text(".prompt pre").count("[an image of 34 tokens]") == 1


def test_every_result_shows_its_image_and_photos_are_shrunk_to_fit(show, tmp_path):
    gymnasium.register("tests/Camera-v0", entry_point=Camera, disable_env_checker=True)
    path = run_with_images(
        tmp_path / "run",
        EnvSettings(id="tests/Camera-v0", options={"side": 500}, max_actions=8),
        ['<tool_call>{"name": "look", "arguments": {}}</tool_call>' * 2 + END],
        context={"think": False, "max_tokens": 9000, "max_reply_tokens": 200},
        turn={"max_actions": 2},
    )
    assert path.stat().st_size < report.episodes.BATCH_BYTES
    page = show(path)
    page.click("[name='all turns']")
    shown = images(page, ".result")
    assert len(set(shown)) == 8 and all(100 < image.size[0] < 500 for image in shown)
    assert images(page, ".observation")[1:] == shown[1::2]
    assert page.get_attribute("img >> nth=0", "alt") == "An image of 500 \u00d7 500 pixels"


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
                "--samples",
                "2",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    assert main(["report", str(tmp_path), str(trained), "--out", str(tmp_path / "both.html")]) == 0
    page = show(tmp_path / "both.html")
    assert "cannot be compared" in page.inner_text(".warning")
    assert page.locator(".summary").count() == 2 and page.inner_text(".result").isdigit()
    assert "100" in page.locator(".figure", has_text="pass^2").inner_text()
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
    page.click(".prompt summary")
    assert "Où? í" in page.inner_text(".prompt pre") and "été 😀" in page.inner_text(".reply")


def test_the_vocabulary_keeps_the_spaces_of_sentencepiece(tmp_path):
    pieces = Tokenizer(models.WordLevel({"▁a": 0, "▁box": 1, "es": 2, "▁.": 3}))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    write_vocabulary(tmp_path, PreTrainedTokenizerFast(tokenizer_object=pieces))
    assert json.loads((tmp_path / "vocabulary.json").read_text()) == [" a", " box", "es", " ."]


def test_each_of_two_runs_has_its_own_readouts_and_baselines(show, tmp_path):
    first = write_run(tmp_path / "first", [10, 20, 30], baselines={"random": 0.11, "blind": 0.12, "oracle": 1}, logged={"logprob_gap": [0, 1.5e-4, 1e-4]})  # fmt: skip
    second = write_run(tmp_path / "second", [15, 70, 60], {"turn.max_turns": 9}, baselines={"random": 0.13, "blind": 0.14, "oracle": 1}, logged={"logprob_gap": [0, 2.5e-5, 5e-5]})  # fmt: skip
    page = show(write_report([first, second], tmp_path / "both.html"))
    assert texts(page, ".wide .readout") == ["first 30.0%", "second 60.0%"]
    page.mouse.move(*middle_of(page.locator(".wide .dot").nth(4)))
    assert texts(page, ".wide .readout") == ["first 20.0%", "second 70.0%"]
    page.touchscreen.tap(*middle_of(page.locator(".wide .dot").nth(3)))
    assert texts(page, ".wide .readout") == ["first 10.0%", "second 15.0%"]
    page.press("[name='chart Log-prob gap']", "ArrowLeft")
    gap = ".chart:has([name='chart Log-prob gap'])"
    assert texts(page, f"{gap} .readout") == ["first 1.5e-4", "second 2.5e-5"]
    assert texts(page, f"{gap} .tick") == ["0", "5e-5", "1e-4", "1.5e-4"]

    assert texts(page, ".level[data-owner=first]") == ["blind 12%", "random 11%"]
    assert texts(page, ".level[data-owner=second]") == ["blind 14%", "random 13%"]
    assert texts(page, ".level:not([data-owner])") == ["oracle 100%"]
    assert ["random 11.0%" in each for each in texts(page, ".baselines")] == [True, False]
    assert ["random 13.0%" in each for each in texts(page, ".baselines")] == [False, True]
    labels = [each.bounding_box() for each in page.locator(".level").all()]
    assert all(upper["y"] + 11 <= lower["y"] for upper, lower in itertools.pairwise(labels))
    curve = page.locator(".wide polyline").first.bounding_box()
    assert all(label["x"] > curve["x"] + curve["width"] for label in labels)

    assert "by 30.0 points (95% interval 20.2 to 38.7)" in page.inner_text(".verdict")
    assert texts(page, ".settings tbody :is(th, td)") == ["turn.max_turns", "9", "(not set)"]


def test_the_best_of_many_validations_is_kept_and_marked(show, tmp_path):
    wins = [94 if step == 101 else 50 for step in range(2500)]
    page = show(write_report([write_run(tmp_path, wins)]))
    page.mouse.move(*middle_of(page.locator(".best")))
    assert "Best, step 101\n94.0%" in page.inner_text(".summary")
    assert texts(page, ".wide .readout") == ["validation 94.0%"]


def test_a_sweep_shows_each_groups_mean_and_seeds_on_a_phone(show, tmp_path):
    for lr, finals in {0.001: [40, 44, 48], 0.003: [80, 82, 87], 0.01: [0, 1, 2]}.items():
        write_seeds(tmp_path, f"lr={lr}", finals, {"actor.lr": lr})
    assert main(["report", str(tmp_path)]) == 0
    page = show(tmp_path / "report.html", width=375)
    assert texts(page, ".full .readout") == ["actor.lr=0.003 83.0%", "actor.lr=0.001 44.0%", "actor.lr=0.01 1.0%"]  # fmt: skip
    assert texts(page, "[data-heading='Each seed']")[1] == "40.0, 44.0, 48.0"
    assert len(texts(page, ".full polygon")) == 3
    page.select_option("[name=Show]", "The seeds of actor.lr=0.003")
    assert texts(page, ".wide .readout") == ["lr=0.003-0 80.0%", "lr=0.003-1 82.0%", "lr=0.003-2 87.0%"]  # fmt: skip
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_an_evaluations_page_has_the_paired_difference_that_it_prints(show, tmp_path):
    result = ragenv.evaluate(env="sokoban", policy="oracle", against="random", episodes=12, baselines=False, out=tmp_path)  # fmt: skip
    size, low, high = (
        100 * result.metrics["paired"][key] for key in ("difference", "ci_low", "ci_high")
    )
    verdict = f"oracle beats random by {size:.1f} points (95% interval {low:.1f} to {high:.1f})"
    assert show(result.report).inner_text(".verdict") == f"{verdict}: the difference is real."


def test_each_turn_of_a_run_with_tools_shows_the_prompt_that_the_model_saw(
    show, tokenizer, tmp_path
):
    taught = ["warm_start.source=oracle", "warm_start.episodes=80", "warm_start.epochs=2", "warm_start.batch_episodes=1", "warm_start.lr=3e-3"]  # fmt: skip
    short = ["options.style=arithmetic", "options.steps=1", "options.digits=1", "context.show_tools=false", "turn.max_turns=3"]  # fmt: skip
    greedy = ["val.before_training=false", "val.temperature=0"]
    assert train(tmp_path, *taught, *short, *greedy, env="calculator", model="micro", steps=0) == 0
    episodes = read_episodes(tmp_path / "episodes/warm-000000.jsonl")
    assert any(turn.call_starts for episode in episodes for turn in episode.turns[:-1])
    page = show(tmp_path / "report.html")
    page.click("[name='all turns']")
    for number, episode in enumerate(episodes):
        page.click(f"[name='episode {number}']")
        while (closed := page.locator(".prompt:not([open]) summary")).count():
            closed.first.click()
        turns = range(len(episode.turns))
        assert texts(page, ".prompt pre") == [
            tokenizer.decode(episode.prompt_ids(n)) for n in turns
        ]
        results = [
            each for turn in episode.turns if turn.call_starts for each in turn.outcome.results
        ]
        assert page.locator(".result").all_text_contents() == results


def test_long_prompts_with_a_window_are_whole_and_a_cut_reply_is_named(show, tokenizer, tmp_path):
    (folder := tmp_path / "episodes").mkdir()
    write_vocabulary(folder, tokenizer)
    env = scripted_env(observations=[f"{letter}\n" * 2500 for letter in "xyz"])
    context = BARE | {"history_window": 2, "max_tokens": 20_000, "max_reply_tokens": 3}
    [episode], *_ = run(tokenizer, ["a reply that is too long"] * 3, env, context=context, turn={"max_turns": 3})  # fmt: skip
    write_episodes(folder / "val-000000.jsonl", [episode])
    (tmp_path / "metrics.jsonl").write_text('{"step": 0}\n')
    page = show(write_report([tmp_path]))
    page.click("[name='all turns']")
    for turn in range(3):
        page.click(f"[name='prompt {turn}']")
    assert texts(page, ".prompt pre") == [tokenizer.decode(episode.prompt_ids(n)) for n in range(3)]
    assert "The reply of turn 1 was cut off at its limit of tokens." in page.inner_text(".ending")


def test_a_summary_is_shown_before_its_turn_and_is_no_turn(show, tokenizer, tmp_path):
    (folder := tmp_path / "episodes").mkdir()
    write_vocabulary(folder, tokenizer)
    episode, *_ = start_thread(
        functools.partial(test_history.play, tokenizer, "summarise", summary="<b>{}")
    ).result()
    write_episodes(folder / "val-000000.jsonl", [episode])
    (tmp_path / "metrics.jsonl").write_text('{"step": 0}\n')
    page = show(write_report([tmp_path]))
    page.click("[name='all turns']")
    cuts = test_history.cuts(episode)
    assert texts(page, ".cut .reply") == [f"<b>{n}" for n in range(1, len(cuts) + 1)]
    assert texts(page, ".turn:has(.cut) .place") == [f"Turn {n + 1} of 24" for n in cuts]
    assert page.locator(".cut").first.inner_text().startswith("Summary of the earlier turns")


def test_episodes_can_be_read_with_the_keyboard(show, trained):
    page = show(trained / "report.html")
    page.focus("[name='episode 0']")
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert page.get_attribute(":focus", "name") == "episode 2"
    assert page.get_attribute(":focus", "aria-pressed") == "true"
    for key in ("Tab", "Tab", *["Enter"] * 6):
        page.keyboard.press(key)
    assert page.inner_text(".place") == "The end" and page.get_attribute(":focus", "name") == "next"


@pytest.fixture
def wait_for_write(monkeypatch):
    writes, write_text = threading.Semaphore(0), report.write_text
    monkeypatch.setattr(report, "write_text", lambda *args: (write_text(*args), writes.release()))
    return lambda: writes.acquire(timeout=60)


def test_a_live_page_is_written_again_and_again(wait_for_write, monkeypatch, tmp_path):
    monkeypatch.setattr(report, "_LEAST_SECONDS_BETWEEN_WRITES", 0.01)
    monkeypatch.setattr(report, "_SHARE_OF_TIME_FOR_WRITES", 1)
    with live_report([tmp_path / "first", tmp_path / "second"], page := tmp_path / "sweep.html"):
        assert wait_for_write() and "first and second" in page.read_text()
        write_run(tmp_path / "first", [10, 77])
        while "77.0%" not in page.read_text():
            assert wait_for_write()


@pytest.fixture
def write_live_page(wait_for_write, monkeypatch):
    """Copies the page that a run has while it is live, and then stops that run by Ctrl-C."""
    monkeypatch.setattr(report, "_LEAST_SECONDS_BETWEEN_WRITES", 1000)

    def write(folder):
        with pytest.raises(KeyboardInterrupt), live_report([folder]):
            assert wait_for_write()
            shutil.copy(folder / "report.html", folder / "live.html")
            raise KeyboardInterrupt
        assert wait_for_write()
        return folder / "live.html"

    return write


def reloads(page):
    """Let the time of the next write pass on the page's clock, and say whether it would reload."""
    page.evaluate("() => { window.reload = () => { window.hasReloaded = true; }; }")
    page.clock.fast_forward(1_010_000)
    return page.evaluate("window.hasReloaded === true")


def test_a_live_page_reloads_and_keeps_the_readers_place(show, write_live_page, tmp_path):
    page = show(write_live_page(write_run(tmp_path, [10, 20])), width=375, with_clock=True)
    page.click("[name='episode 20']")
    where = "[scrollY, document.querySelector('.list').scrollTop]"
    before = page.evaluate(where)
    (tmp_path / "episodes/val-000001.jsonl").unlink()  # As if the sample had moved on.
    write_live_page(write_run(tmp_path, [10, 20, 77]))
    with page.expect_event("load"):  # The first navigation is only the saving of the place.
        page.clock.fast_forward(1_010_000)
    assert "77.0%" in page.inner_text(".summary") and page.inner_text(".status").startswith("Live")
    assert page.evaluate(where) == before and min(before) > 0
    assert page.input_value("[name=Step]") == "Step 1, validation"
    assert page.get_attribute(".list [aria-pressed=true]:focus", "name") == "episode 20"
    page.click("[name=pause]")
    assert not reloads(page)
    page.click("[name=pause]")
    assert reloads(page)


def test_the_page_stops_reloading_once_the_run_has_ended_or_died(show, write_live_page, tmp_path):
    page = show(write_live_page(write_run(tmp_path, [10], {"steps": 2})), with_clock=True)
    for _ in range(3):
        with page.expect_event("load"):
            page.clock.fast_forward(4_000_000)
    assert "seems to have died" in page.inner_text(".status") and not reloads(page)
    page = show(tmp_path / "report.html", with_clock=True)
    assert "of 2, unfinished" in page.inner_text(".summary")
    assert not page.locator(".status").count() and not reloads(page)


def test_the_folders_of_both_releases_open(show, tmp_path):
    stored = Path(__file__).parents[2] / "stored"
    names = ("v1/ppo", "v1/lora", "v1/evaluation", "92d634d/grid", "92d634d/qa")
    page = show(write_report([stored / name for name in names], tmp_path / "all.html"))
    for name in names:
        page.select_option("[name=From]", Path(name).name)
        assert page.locator(".reply").count() == 1
    assert page.locator(".summary").count() == len(names)
