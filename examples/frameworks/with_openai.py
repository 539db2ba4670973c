"""An agent with one tool, on OpenAI's client."""

import json

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": NUMBERS}}]


async def agent(task, client):
    messages = [{"role": "user", "content": task["question"]}]
    while True:
        answer = await client.chat.completions.create(
            model="policy", messages=messages, tools=TOOLS
        )
        message = answer.choices[0].message
        if not message.tool_calls:
            return message.content == task["answer"]
        messages.append(message)
        for call in message.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
