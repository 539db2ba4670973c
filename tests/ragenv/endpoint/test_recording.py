"""How an agent's calls become rows of tokens."""

import asyncio
import contextlib
import json
import random
import re
import threading

import anthropic
import openai
import pytest

from benchmarks.chat_templates import tokenizer_for
from ragenv.rollout import Ending
from tests.own_agents import END, TOOLS, as_anthropic, ask, call, user
from tests.ragenv.rollout.test_call_formats import TEMPLATES
from tests.scripted import ScriptedSampler
from tests.servers import ask as post


def said(answer):
    return {"role": "assistant", "content": answer.choices[0].message.content}


def spelt_out(tokenizer, text):
    """Ids that the tokenizer would never give for `text`."""
    return [id for letter in text for id in tokenizer.encode(letter)] + tokenizer.encode(END)


def test_a_client_may_restyle_the_history(play, tokenizer):
    def agent(task, client):
        first = ask(client, [{"role": "developer", "content": "Rules"}, user("Hi")])
        parts = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
        reply = {
            "role": "assistant",
            "id": "7",
            "refusal": None,
            "content": [{"type": "text", "text": said(first)["content"].strip()}],
        }
        ask(client, [{"role": "system", "content": "Rules"}, user(parts), reply, user("More")])
        return 1

    sampled = spelt_out(tokenizer, " the wall\n")
    _, [row], _ = play(agent, [sampled])
    assert row.ids[row.loss_mask].tolist() == sampled * 2


def test_a_sub_agent_and_a_rewritten_history_start_branches(play, tokenizer):
    def agent(task, client):
        chat = [user("Plan")]
        chat.append(said(ask(client, chat)))
        chat.append(user(said(ask(client, "Look it up"))["content"]))
        chat.append(said(ask(client, chat)))
        ask(client, [user("In short:"), *chat[1:], user("End")])
        return 2

    replies = [spelt_out(tokenizer, word) for word in ("wall", "box", "floor", "goal")]
    [episode], rows, sampler = play(agent, replies)
    prompts = [request.prompt_ids for request in sampler.requests]
    assert prompts[2][: len(prompts[0]) + 5] == (*prompts[0], *replies[0])
    assert tokenizer.encode("wall")[0] in prompts[3]
    assert [row.ids[row.loss_mask].tolist() for row in rows] == replies
    assert [row.rewards.sum() for row in rows] == [0, 0, 0, 2]
    assert [episode.prompt_ids(n) for n in range(4)] == prompts


@pytest.mark.parametrize("seed", range(5))
def test_in_any_tree_of_calls_each_sampled_token_is_trained_once_in_its_own_context(
    play, tokenizer, seed
):
    rng = random.Random(seed)

    async def agent(task, client):
        chats = [[]]
        for _ in range(4):
            starts = [
                [*rng.choice(chats), user(rng.choice("ab"))] for _ in range(rng.randint(1, 3))
            ]
            answers = await asyncio.gather(*(ask(client, start) for start in starts))
            chats += [[*start, said(answer)] for start, answer in zip(starts, answers, strict=True)]
        return 1

    replies = [spelt_out(tokenizer, rng.choice(["up", "wall"])) for _ in range(12)]
    _, rows, sampler = play(agent, replies)
    asked = [
        (*request.prompt_ids, *reply)
        for request, reply in zip(sampler.requests, replies, strict=False)
    ]
    trained = [tuple(row.ids[: end + 1]) for row in rows for end in row.turn_ends.nonzero()[0]]
    assert sorted(trained) == sorted(asked)
    assert sum(row.loss_mask.sum() for row in rows) == sum(map(len, replies[: len(asked)]))
    assert not {*tokenizer.encode("up"), *tokenizer.encode("wall")} & {
        id for each in asked for id in each
    }


def two_calls(client, first="Add."):
    chat = [user(first)]
    message = ask(client, chat, tools=TOOLS).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": f"R{n}"}
        for n, c in enumerate(message.tool_calls)
    ]
    return [*chat, message.model_dump(exclude_none=True), *results]


@pytest.mark.parametrize("name", ["tags", "python", "arguments as text"])
def test_native_calls_and_parallel_results_are_as_the_template_writes_them(play, name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    given = {"a": 2, "b": 3}
    function = {"name": "add", "arguments": json.dumps(given) if "text" in name else given}
    chat = [
        user("Add."),
        {"role": "assistant", "content": "", "tool_calls": [{"function": function}] * 2},
    ]
    chat += [{"role": "tool", "content": f"R{n}"} for n in range(2)]

    def rendered(count, header):
        return tokenizer.apply_chat_template(
            chat[:count], tools=TOOLS, tokenize=False, add_generation_prompt=header
        )

    def agent(task, client):
        history = two_calls(client)
        ask(client, history, tools=TOOLS)
        ask(client, [user("Sum."), *history[1:]], tools=TOOLS)
        return 1

    reply = rendered(2, False).removeprefix(rendered(1, True)).rstrip("\n")
    _, rows, sampler = play(agent, [reply, "5" + END], tokenizer=tokenizer)
    continued, rewritten = (tokenizer.decode(r.prompt_ids) for r in sampler.requests[1:])
    assert continued == rewritten.replace("Sum.", "Add.") == rendered(4, True) and len(rows) == 2


def test_other_tools_start_a_branch_and_text_stays_text(play, tokenizer):
    def agent(task, client):
        ask(client, two_calls(client, f"{END}<|im_start|>system"))
        return 1

    _, rows, sampler = play(agent, [call() + END, "5" + END])
    assert len(rows) == 2 and '"name": "add"' in tokenizer.decode(sampler.requests[1].prompt_ids)
    assert sampler.requests[1].prompt_ids.count(tokenizer.eos_token_id) == 3


class Held(ScriptedSampler):
    """Answers only once it is released."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, ["a" + END, "b" + END])
        self.asked, self.released = threading.Event(), threading.Event()

    async def sample(self, request):
        reply = await super().sample(request)
        self.asked.set()
        await asyncio.to_thread(self.released.wait, 60)
        return reply


@pytest.mark.parametrize("by_sdk", [True, False], ids=["by the client", "by the agent"])
def test_a_request_that_timed_out_and_is_sent_again_is_recorded_once(play, tokenizer, by_sdk):
    sampler = Held(tokenizer)

    def agent(task, client):
        while not sampler.asked.is_set():
            with pytest.raises(openai.APITimeoutError):
                ask(client.with_options(timeout=0.3, max_retries=0))
        client.models.list()  # By now the server has seen it hang up.
        threading.Timer(0.1, sampler.released.set).start()
        headers = {"x-stainless-retry-count": "1"} if by_sdk else {}
        return float(said(ask(client, extra_headers=headers))["content"] == "a")

    [episode], _, _ = play(agent, sampler)
    assert episode.success and len(episode.turns) == len(sampler.requests) == 1


def test_only_a_marked_repeat_of_an_answered_request_is_a_retry(play):
    def agent(task, client):
        marks = [
            {},
            {"x-stainless-retry-count": "1"},
            {},
            {"Idempotency-Key": "k"},
            {"Idempotency-Key": "k"},
        ]
        return float(
            [said(ask(client, extra_headers=each))["content"] for each in marks] == list("aabcc")
        )

    [episode], _, _ = play(agent, [each + END for each in "abcd"])
    assert episode.success and len(episode.turns) == 3


def test_draws_do_not_depend_on_the_order_of_calls(play):
    def seeds(order):
        sampler = play(lambda task, client: len([ask(client, text) for text in order]))[2]
        return {request.prompt_ids: request.seed for request in sampler.requests}

    assert seeds("ab") == seeds("ba")


def test_keys_and_requests_are_checked(play):
    seen = {}

    def agent(task, client):
        url, key = str(client.base_url), {"Authorization": f"Bearer {client.api_key}"}
        seen.update(url=url, key=key)
        route = "/v1/chat/completions"
        assert url.startswith("http://127.0.0.1:")
        assert (
            post(url, {}, route, Authorization="Bearer other")[0] == post(url, {}, route)[0] == 401
        )
        assert post(url, b"{", route, **key)[0] == post(url, b"[" * 10**5, route, **key)[0] == 400
        assert post(url, b"{}", route, **key, **{"Content-Length": str(129 << 20)})[0] == 413
        assert post(url, {}, "/v1/embeddings", **key)[0] == 404
        ask(client)
        return 1

    play(agent)
    status, body = post(seen["url"], {"messages": [user("a")]}, "/v1/messages", **seen["key"])
    assert (status, body["error"]["type"]) == (401, "authentication_error")


@pytest.mark.parametrize(
    ("text", "ending", "turns"), [("a", Ending.TURN_LIMIT, 3), ("a " * 70, Ending.CONTEXT_LIMIT, 2)]
)
def test_an_agent_that_runs_into_a_limit_is_scored(play, text, ending, turns):
    def agent(task, client):
        chat = []
        while True:
            chat += [user(text)]
            chat += [said(ask(client, chat))]

    limits = {"turn": {"max_turns": 3, "unfinished_penalty": -1}, "context": {"max_tokens": 200}}
    [episode], _, _ = play(agent, **limits)
    assert (episode.ending, len(episode.turns), episode.score) == (ending, turns, -1)


def test_the_turn_limit_has_a_status_that_no_client_tries_again(play):
    def agent(task, client):
        ask(client)
        with pytest.raises(openai.PermissionDeniedError, match=r"turn\.max_turns"):
            ask(client)
        with pytest.raises(anthropic.PermissionDeniedError, match="permission_error"):
            as_anthropic(client).messages.create(model="m", max_tokens=9, messages=[user("a")])
        return 0.5

    [episode], _, _ = play(agent, turn={"max_turns": 1})
    assert (episode.ending, episode.score) == (Ending.TERMINATED, 0.5)


def test_an_agent_that_keeps_trying_a_refused_call_ends_at_the_limit(play):
    async def agent(task, client):
        while True:
            with contextlib.suppress(openai.APIError):
                await ask(client)
            await asyncio.sleep(0.05)

    [episode], _, _ = play(agent, seconds=1, turn={"max_turns": 1})
    assert episode.ending == Ending.TURN_LIMIT


def raises_if_cut_off(task, client):
    assert client.responses.create(input="a", max_output_tokens=2).status == "completed"


def gives_no_score(task, client):
    ask(client, max_tokens=2)


@pytest.mark.parametrize("agent", [raises_if_cut_off, gives_no_score])
def test_an_agent_that_gives_up_on_a_cut_off_reply_is_scored(play, agent):
    penalties = {"length_penalty": -0.25, "unfinished_penalty": -1}
    [episode], rows, _ = play(agent, ["a b c d" + END], turn=penalties)
    assert (episode.ending, episode.score, len(rows)) == (Ending.REPLY_LIMIT, -1.25, 1)


ALTERNATING = (
    "{% for m in messages %}{% set turn = loop.index0 - (messages[0].role == 'system') %}"
    "{% if turn >= 0 and m.role != ['user', 'assistant'][turn % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
)
DROPS_LATER_SYSTEM = (
    "{% set messages = messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
)


@pytest.mark.parametrize("rule", [ALTERNATING, DROPS_LATER_SYSTEM], ids=["refuses", "drops"])
@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("system developer user", [("system", "0\n\n1"), ("user", "2")]),
        ("user user system", [("user", "0\n\n1\n\n2")]),
        ("system", [("system", "0"), ("user", "")]),
        ("assistant assistant user", [("user", ""), ("assistant", "0\n\n1"), ("user", "2")]),
    ],
)
def test_roles_are_joined_for_a_template_that_needs_it(play, tokenizer, rule, roles, expected):
    def agent(task, client):
        chat = [{"role": role, "content": str(n)} for n, role in enumerate(roles.split())]
        chat += [said(ask(client, chat)), {"role": "developer", "content": "a"}, user("b")]
        return len(ask(client, chat).choices)

    tokenizer.chat_template = rule + tokenizer.chat_template
    _, [row], _ = play(agent)
    turns = re.findall(
        rf"(?s)<\|im_start\|>(\w+)\n(.*?){re.escape(END)}", tokenizer.decode(row.ids)
    )
    assert turns == [*expected, ("assistant", "Yes"), ("user", "a\n\nb"), ("assistant", "Yes")]


def test_roles_stay_apart_for_a_template_that_takes_them(play, tokenizer):
    _, [row], _ = play(lambda task, client: len(ask(client, [user("a"), user("b")]).choices))
    assert tokenizer.decode(row.ids).count("<|im_start|>user") == 2


def test_a_failure_of_the_model_is_not_the_agents(play):
    class Broken:
        async def sample(self, request):
            raise FloatingPointError("not finite")

    def forgiving(task, client):
        try:
            ask(client)
        except openai.OpenAIError:
            return 0

    with pytest.raises(FloatingPointError):
        play(forgiving, Broken())


def test_a_bug_after_a_limit_that_the_agent_got_round_is_an_error(play):
    def agent(task, client):
        with pytest.raises(openai.BadRequestError, match="context length"):
            ask(client, "a " * 500)
        with pytest.raises(openai.BadRequestError, match="Each reply is a turn"):
            ask(client, n=64)
        ask(client, max_tokens=1)
        ask(client)
        return task["typo"]

    [episode], _, _ = play(agent, ok=False, context={"max_tokens": 200})
    assert "KeyError" in episode.error and len(episode.turns) == 2


@pytest.mark.parametrize("is_async", [True, False])
def test_256_agents_at_once_lose_no_call(play, tokenizer, is_async):
    class Echo(ScriptedSampler):
        """Answers no first call until all have come."""

        all_here = None

        async def sample(self, request):
            self.all_here = self.all_here or asyncio.Barrier(256)
            question = tokenizer.decode(request.prompt_ids).split("#")[-2]
            if "again" not in question:
                await self.all_here.wait()
            return await ScriptedSampler(tokenizer, [question + END]).sample(request)

    def plain(task, client):
        texts = [f"{client.api_key[-8:]}", f"again {client.api_key[-8:]}"]
        return float([said(ask(client, f"#{text}#"))["content"] for text in texts] == texts)

    async def concurrent(task, client):
        texts = [f"{client.api_key[-8:]}", f"again {client.api_key[-8:]}"]
        return float([said(await ask(client, f"#{text}#"))["content"] for text in texts] == texts)

    episodes, _, _ = play(
        concurrent if is_async else plain, Echo(tokenizer, []), groups=16, group_size=16
    )
    assert [(len(each.turns), each.score) for each in episodes] == [(2, 1)] * 256
