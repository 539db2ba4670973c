"""An agent with one tool, on Anthropic's client."""

from anthropic import AsyncAnthropic

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"name": "add", "input_schema": NUMBERS}]


async def agent(task, client):
    messages = [{"role": "user", "content": task["question"]}]
    async with AsyncAnthropic(base_url=str(client.base_url), api_key=client.api_key) as anthropic:
        while True:
            answer = await anthropic.messages.create(
                model="policy", messages=messages, tools=TOOLS, max_tokens=200
            )
            calls = [block for block in answer.content if block.type == "tool_use"]
            if not calls:
                return answer.content[0].text == task["answer"]
            results = [
                {"type": "tool_result", "tool_use_id": c.id, "content": str(sum(c.input.values()))}
                for c in calls
            ]
            messages.append({"role": "assistant", "content": answer.content})
            messages.append({"role": "user", "content": results})
