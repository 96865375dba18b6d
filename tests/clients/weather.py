"""One task with a tool, for the client that is named. The server's address comes from the environment."""

import asyncio
import json
import sys

import pydantic

MODEL = "granite-4.0-350m"
QUESTION = "What is the weather in Paris?"
asked = []


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return "It is 17 degrees and cloudy."


def an_openai_agent():
    import agents

    return agents.Agent(
        "Forecaster", model=MODEL, tools=[agents.function_tool(get_weather)], output_type=Weather
    )


def with_openai_agents():
    import agents

    return agents.Runner.run_sync(an_openai_agent(), QUESTION).final_output.degrees


async def with_openai_agents_streamed():
    import agents

    result = agents.Runner.run_streamed(an_openai_agent(), QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output.degrees


def with_pydantic_ai():
    import pydantic_ai

    return pydantic_ai.Agent(f"openai:{MODEL}", tools=[get_weather]).run_sync(QUESTION).output


def with_anthropic():
    import anthropic

    messages = [{"role": "user", "content": QUESTION}]
    tools = [anthropic.beta_tool(get_weather)]
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL, max_tokens=200, messages=messages, tools=tools, stream=True
    )
    return runner.until_done().content[0].text


CLIENTS = {
    "openai-agents": with_openai_agents,
    "openai-agents-streamed": lambda: asyncio.run(with_openai_agents_streamed()),
    "pydantic-ai": with_pydantic_ai,
    "anthropic": with_anthropic,
}

if __name__ == "__main__":
    print(json.dumps({"answer": CLIENTS[sys.argv[1]](), "asked": asked}))
