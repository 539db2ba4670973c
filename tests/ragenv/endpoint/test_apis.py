"""The three APIs, through their real clients."""

import json

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.own_agents import ADD, END, SCHEMA, TOOLS, as_anthropic, ask, call, user


def chat_completions(client, stream):
    messages = [{"role": "system", "content": "Be brief."}, user("Add.")]
    while True:
        if stream:
            usage = {"include_usage": True}
            with client.chat.completions.stream(
                model="m", messages=messages, tools=TOOLS, stream_options=usage
            ) as events:
                answer = events.get_final_completion()
        else:
            answer = ChatCompletion.model_validate(ask(client, messages, tools=TOOLS).model_dump())
        message = answer.choices[0].message
        if not message.tool_calls:
            return message.content, answer.usage.prompt_tokens
        messages.append(message.model_dump())
        for made in reversed(message.tool_calls):
            total = sum(json.loads(made.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": made.id, "content": str(total)})


def responses(client, stream, by_id=False):
    fields = {"model": "m", "instructions": "Be brief.", "tools": [{"type": "function", **ADD}]}
    items = [user("Add.")]
    while True:
        if stream:
            with client.responses.stream(input=items, **fields) as events:
                answer = events.get_final_response()
        else:
            answer = client.responses.create(input=items, **fields)
            Response.model_validate(answer.model_dump())
        made = [item for item in answer.output if item.type == "function_call"]
        if not made:
            return answer.output_text, answer.usage.input_tokens
        items += [item.model_dump(warnings=False) for item in answer.output]
        if by_id:
            items, fields["previous_response_id"] = [], answer.id
        for each in reversed(made):
            total = str(sum(json.loads(each.arguments).values()))
            items.append({"type": "function_call_output", "call_id": each.call_id, "output": total})


def responses_by_id(client, stream):
    return responses(client, stream, by_id=True)


def messages(client, stream):
    client = as_anthropic(client)
    tools = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
    fields = {"model": "m", "system": "Be brief.", "tools": tools, "max_tokens": 300}
    chat = [user("Add.")]
    while True:
        if stream:
            with client.messages.stream(messages=chat, **fields) as events:
                answer = events.get_final_message()
        else:
            answer = client.messages.create(messages=chat, **fields)
            anthropic.types.Message.model_validate(answer.model_dump())
        if answer.stop_reason != "tool_use":
            return answer.content[0].text, answer.usage.input_tokens
        results = [
            {
                "type": "tool_result",
                "tool_use_id": block.id,
                "content": str(sum(block.input.values())),
            }
            for block in reversed(answer.content)
            if block.type == "tool_use"
        ]
        chat += [{"role": "assistant", "content": answer.content}, user(results)]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("talk", [chat_completions, responses, responses_by_id, messages])
def test_every_api_gives_the_same_ids_and_continues_the_sampled_ones(play, tokenizer, talk, stream):
    seen = []
    replies = [f"So. {call()}\n{call(10, 20)}{END}", f"5 and 30 √{END}"]
    [episode], [row], sampler = play(
        lambda task, client: seen.append(talk(client, stream)) or 1, replies
    )
    first, second = (request.prompt_ids for request in sampler.requests)
    assert seen == [("5 and 30 √", len(second))]
    assert tokenizer.decode(row.ids[row.loss_mask]) == "".join(replies)
    assert tokenizer.decode(second) == tokenizer.decode(first) + replies[0] + (
        "\n<|im_start|>user\n<tool_response>\n5\n</tool_response>\n<tool_response>\n30\n"
        "</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert tokenizer.decode(first).startswith(
        "<|im_start|>system\nBe brief.\n\nYou have these tools:\n" + json.dumps(TOOLS[0])
    )
    assert (episode.turns[0].outcome.results, episode.score) == (("5", "30"), 1)


FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
CANNOT = {
    "audio": (lambda c: ask(c, [user([{"type": "input_audio"}])]), "only text and images.*input_audio"),
    "schema": (lambda c: ask(c, response_format=FORMAT), "response_format: .*held to a format"),
    "json": (lambda c: ask(c, response_format={"type": "json_object"}), "held to a format"),
    "logprobs": (lambda c: ask(c, logprobs=True), "logprobs"),
    "penalty": (lambda c: ask(c, frequency_penalty=0.5), "frequency_penalty"),
    "bias": (lambda c: ask(c, logit_bias={"5": 9}), "logit_bias"),
    "unknown": (lambda c: ask(c, extra_body={"guided_regex": "a"}), "guided_regex: .*not support"),
    "no messages": (lambda c: ask(c, []), "messages"),
    "unlisted tool": (lambda c: ask(c, tool_choice="required"), "not in tools"),
    "stray result": (lambda c: ask(c, [user("a"), {"role": "tool", "tool_call_id": "x", "content": ""}]), "does not follow"),
    "hosted tool": (lambda c: c.responses.create(input="a", tools=[{"type": "web_search"}]), "tools"),
    "file": (lambda c: c.responses.create(input=[user([{"type": "input_file"}])]), "input_file"),
    "text format": (lambda c: c.responses.create(input="a", text={"format": {"type": "json_object"}}), "held to a format"),
    "unknown response": (lambda c: c.responses.create(input="a", previous_response_id="x"), "no response"),
    "anthropic document": (lambda c: as_anthropic(c).messages.create(model="m", max_tokens=9, messages=[user([{"type": "document"}])]), "document"),
    "anthropic format": (lambda c: as_anthropic(c).messages.create(model="m", max_tokens=9, messages=[user("a")], output_config={"format": {"type": "json_schema"}}), "held to a format"),
}  # fmt: skip


@pytest.mark.parametrize("case", CANNOT)
def test_what_cannot_be_honoured_is_refused_in_the_apis_own_shape(play, case):
    def agent(task, client):
        library = anthropic if case.startswith("anthropic") else openai
        with pytest.raises(library.BadRequestError, match=CANNOT[case][1]) as refused:
            CANNOT[case][0](client)
        body = refused.value.response.json()
        assert body["error"]["type"] == "invalid_request_error"
        assert (body.get("type") == "error") == (library is anthropic)
        ask(client, response_format={"type": "text"}, frequency_penalty=0, temperature=0, user="u")
        return 1

    assert len(play(agent)[2].requests) == 1


def first_reply(play, reply, context=None, **fields):
    seen = []
    played = play(
        lambda task, client: seen.append(ask(client, **fields)) or 0, [reply], context=context or {}
    )
    choice = seen[0].choices[0]
    made = [
        (c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()
    ]
    return (choice.message.content, made, choice.finish_reason), played[2].requests[0]


ADDED = [("add", {"a": 2, "b": 3})]


@pytest.mark.parametrize(
    ("reply", "fields", "expected"),
    [
        (f"Sum {call()}", {"max_tokens": 30}, ("Sum", [], "length")),
        (f"Sum {call()}", {"max_tokens": 8}, ("Sum ", [], "length")),
        (call() + call(), {"max_tokens": 90}, (None, ADDED, "length")),
        (call(name="rm") + END, {}, (call(name="rm"), [], "stop")),
        ("<tool_call>{oops</tool_call>" + END, {}, ("<tool_call>{oops</tool_call>", [], "stop")),
        ('{"sum": 5}' + END, {}, ('{"sum": 5}', [], "stop")),
        (call() + END, {"tool_choice": "none"}, (call(), [], "stop")),
        (call() + call(7) + END, {"parallel_tool_calls": False}, (None, ADDED, "tool_calls")),
        ("One\nSeen:", {"stop": "\nSeen:"}, ("One", [], "stop")),
        (' "add", "arguments": {"a": 2, "b": 3}}</tool_call>' + END, {"tool_choice": "required"}, (None, ADDED, "tool_calls")),
    ],
)  # fmt: skip
def test_how_a_reply_is_read(play, reply, fields, expected):
    assert first_reply(play, reply, tools=TOOLS, **fields)[0] == expected


def test_a_named_tool_is_called_as_structured_output_asks(play, tokenizer):
    choice = {"type": "function", "function": {"name": "add"}}
    read, request = first_reply(play, ' {"a": 2, "b": 3}}' + END, tools=TOOLS, tool_choice=choice)
    assert read == (None, ADDED, "tool_calls")
    assert tokenizer.decode(request.prompt_ids).endswith(
        'assistant\n<tool_call>\n{"name": "add", "arguments":'
    )


def test_reasoning_is_split_off_only_if_the_run_asked_for_it(play):
    assert first_reply(play, "<think>Hm</think>4" + END)[0][0] == "<think>Hm</think>4"
    assert first_reply(play, "Hm</think> 4" + END, {"think": True})[0][0] == "4"


def test_the_lower_limit_of_a_reply_holds(play):
    limits = [
        first_reply(play, "a" + END, {"max_reply_tokens": 20}, max_completion_tokens=n)[
            1
        ].max_tokens
        for n in (5, 500)
    ]
    assert limits == [5, 20]


def test_n_replies_are_all_sampled_and_recorded(play):
    def agent(task, client):
        return float([c.message.content for c in ask(client, n=3).choices] == list("abc"))

    [episode], rows, sampler = play(agent, [each + END for each in "abc"])
    assert episode.success and len(rows) == len({r.seed for r in sampler.requests}) == 3


def test_a_prefilled_reply_goes_on_and_is_continued(play, tokenizer):
    def agent(task, client):
        fields = {"model": "m", "max_tokens": 9, "stop_sequences": ["!"]}
        start = [user("Name it."), {"role": "assistant", "content": "It is"}]
        reply = as_anthropic(client).messages.create(messages=start, **fields)
        assert (reply.content[0].text, reply.stop_sequence) == (" red", "!")
        start[1]["content"] += " red"
        as_anthropic(client).messages.create(messages=[*start, user("Why?")], **fields)
        return 1

    _, [row], _ = play(agent, [" red!", "So" + END])
    assert tokenizer.decode(row.ids[row.loss_mask]) == " red!So" + END
    assert "assistant\nIt is red!<|im_end|>" in tokenizer.decode(row.ids)


def test_tokens_are_counted_with_no_call_to_the_model(play):
    def agent(task, client):
        other, chat = as_anthropic(client), [user("Add.")]
        tools = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
        for _ in range(2):
            count = other.messages.count_tokens(model="m", messages=chat, tools=tools).input_tokens
            same = client.responses.input_tokens.count(
                input=chat, tools=[{"type": "function", **ADD}]
            )
            counts.append((count, same.input_tokens))
            reply = ask(client, chat, tools=TOOLS).choices[0].message.content
            chat += [{"role": "assistant", "content": reply}, user("More.")]
        too_long = other.messages.count_tokens(model="m", messages=[user("a " * 3000)])
        return too_long.input_tokens > 2000

    counts = []
    [episode], _, sampler = play(agent, context={"max_tokens": 2000})
    assert counts == [(len(request.prompt_ids),) * 2 for request in sampler.requests]
    assert episode.success and len(episode.turns) == 2


def test_the_model_is_described_in_both_apis(play):
    def agent(task, client):
        for each, kind in (
            (client, openai.types.Model),
            (as_anthropic(client), anthropic.types.ModelInfo),
        ):
            for model in (*each.models.list(), each.models.retrieve("policy")):
                names.append(kind.model_validate(model.to_dict()).id)
        return len(ask(client).choices)

    names = []
    play(agent)
    assert names == ["policy"] * 4


def test_fields_that_ask_nothing_of_the_model_are_served(play):
    def agent(task, client):
        ask(client, top_logprobs=0, logprobs=False)
        compaction = [{"type": "compaction", "compact_threshold": 9000}]
        client.responses.create(input="a", top_logprobs=0, context_management=compaction)
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        beta = as_anthropic(client).beta.messages
        beta.create(model="m", max_tokens=9, messages=[user("a")], context_management=edits)
        with pytest.raises(openai.BadRequestError, match="top_logprobs"):
            ask(client, top_logprobs=3)
        return 1

    assert len(play(agent)[2].requests) == 3


def test_a_single_call_is_not_stopped_at_a_tag_in_its_argument(play):
    made = '<tool_call>\n{"name": "add", "arguments": {"a": "x</tool_call>"}}\n</tool_call>'
    read, request = first_reply(play, made, tools=TOOLS, parallel_tool_calls=False)
    [stop] = request.stop_strings
    assert made.index(stop) + len(stop) == len(made)
    assert read == (None, [("add", {"a": "x</tool_call>"})], "tool_calls")
