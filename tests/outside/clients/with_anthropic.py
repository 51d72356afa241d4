from anthropic import Anthropic, beta_tool
from task import CITY, INSTRUCTIONS, MAX_TOKENS, MODEL, QUESTIONS, get_weather, report

client = Anthropic(max_retries=0)
history, usage, counted = [], [], []
conversation = {
    "model": MODEL,
    "system": INSTRUCTIONS,
    "messages": history,
    "tools": [{"name": "get_weather", "description": get_weather.__doc__, "input_schema": CITY}],
    "thinking": {"type": "disabled"},
}


def turn():
    """The answer, or None if the model has called the tool."""
    counted.append(client.messages.count_tokens(**conversation).input_tokens)
    with client.messages.stream(**conversation, max_tokens=MAX_TOKENS, extra_body={"temperature": 0}) as stream:
        reply = stream.get_final_message()
    cached = reply.usage.cache_read_input_tokens
    usage.append((reply.usage.input_tokens + cached, cached))
    history.append(reply.to_param())
    if reply.stop_reason != "tool_use":
        return reply.content[-1].text
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)} for call in calls]
    history.append({"role": "user", "content": results})
    return None


def answer(question):
    history.append({"role": "user", "content": question})
    return next(text for _ in range(3) if (text := turn()) is not None)


def think():
    """The types of an answer's blocks, and the tokens of its thought."""
    messages = [{"role": "user", "content": "Is 91 a prime?"}]
    thinking = {"type": "enabled", "budget_tokens": 12}
    reply = client.messages.create(
        model=MODEL, messages=messages, thinking=thinking, max_tokens=24, extra_body={"temperature": 0}
    )
    return [block.type for block in reply.content], reply.usage.output_tokens_details.thinking_tokens


@beta_tool
def ping() -> str:
    """Check the connection."""
    return "pong"


def run_tools():
    """The stop reasons of two turns of the client's own loop, which first asks the server to hold the history."""
    runner = client.beta.messages.tool_runner(
        model=MODEL,
        messages=[{"role": "user", "content": "Ping."}],
        tools=[ping],
        tool_choice={"type": "tool", "name": "ping"},
        thinking={"type": "disabled"},
        max_tokens=MAX_TOKENS,
        max_iterations=2,
    )
    return [reply.stop_reason for reply in runner]


report([answer(question) for question in QUESTIONS], usage, counted=counted, thought=think(), runner=run_tools())
