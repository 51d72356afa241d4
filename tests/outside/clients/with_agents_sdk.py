import asyncio

from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from task import INSTRUCTIONS, MAX_TOKENS, MODEL, QUESTIONS, get_weather, report

set_tracing_disabled(True)
agent = Agent(
    name="Forecaster",
    instructions=INSTRUCTIONS,
    model=OpenAIResponsesModel(MODEL, AsyncOpenAI(max_retries=0)),
    model_settings=ModelSettings(temperature=0, max_tokens=MAX_TOKENS, reasoning={"effort": "none"}),
    tools=[function_tool(get_weather)],
)


async def main():
    first = await Runner.run(agent, QUESTIONS[0], max_turns=3)
    second = Runner.run_streamed(
        agent, [*first.to_input_list(), {"role": "user", "content": QUESTIONS[1]}], max_turns=3
    )
    async for _ in second.stream_events():
        pass
    counts = [response.usage for response in (*first.raw_responses, *second.raw_responses)]
    usage = [(each.input_tokens, each.input_tokens_details.cached_tokens) for each in counts]
    report([first.final_output, second.final_output], usage)


asyncio.run(main())
