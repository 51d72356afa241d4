import asyncio

from pydantic_ai import Agent, ModelResponse, UsageLimits
from task import API, INSTRUCTIONS, MAX_TOKENS, MODEL, QUESTIONS, get_weather, report

provider, settings = {
    "chat": ("openai-chat", {"temperature": 0, "openai_reasoning_effort": "none"}),
    "responses": ("openai-responses", {"temperature": 0, "openai_reasoning_effort": "none"}),
    "messages": ("anthropic", {"extra_body": {"temperature": 0}, "anthropic_thinking": {"type": "disabled"}}),
}[API]
agent = Agent(
    f"{provider}:{MODEL}",
    instructions=INSTRUCTIONS,
    tools=[get_weather],
    model_settings=settings | {"max_tokens": MAX_TOKENS},
)


async def main():
    limits = UsageLimits(request_limit=3)
    first = await agent.run(QUESTIONS[0], usage_limits=limits)
    async with agent.run_stream(QUESTIONS[1], message_history=first.all_messages(), usage_limits=limits) as second:
        answers = [first.output, await second.get_output()]
    counts = [message.usage for message in second.all_messages() if isinstance(message, ModelResponse)]
    report(answers, [(each.input_tokens, each.cache_read_tokens) for each in counts])


asyncio.run(main())
