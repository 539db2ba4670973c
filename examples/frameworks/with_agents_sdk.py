"""An agent with one tool, on the OpenAI Agents SDK. It speaks the Responses API."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


ADDER = Agent(name="adder", model="policy", tools=[add])


async def agent(task, client):
    config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
    result = await Runner.run(ADDER, task["question"], run_config=config)
    return result.final_output == task["answer"]
