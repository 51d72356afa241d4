import json

from openai import OpenAI
from task import API, CITY, INSTRUCTIONS, MAX_TOKENS, MODEL, QUESTIONS, get_weather, report

client = OpenAI(max_retries=0)
tool = {"name": "get_weather", "description": get_weather.__doc__, "parameters": CITY}
history, usage = [{"role": "system", "content": INSTRUCTIONS}], []


def chat_turn():
    """The answer, or None if the model has called the tool."""
    reply = client.chat.completions.create(
        model=MODEL,
        messages=history,
        tools=[{"type": "function", "function": tool}],
        reasoning_effort="none",
        temperature=0,
        max_completion_tokens=MAX_TOKENS,
    )
    usage.append((reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens))
    history.append(message := reply.choices[0].message)
    for call in message.tool_calls or []:
        result = get_weather(**json.loads(call.function.arguments))
        history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None if message.tool_calls else message.content


def responses_turn():
    with client.responses.stream(
        model=MODEL,
        input=history,
        tools=[{"type": "function"} | tool],
        reasoning={"effort": "none"},
        temperature=0,
        max_output_tokens=MAX_TOKENS,
    ) as stream:
        reply = stream.get_final_response()
    usage.append((reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens))
    history.extend(reply.output)
    calls = [item for item in reply.output if item.type == "function_call"]
    for call in calls:
        result = get_weather(**json.loads(call.arguments))
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return None if calls else reply.output_text


def answer(question):
    history.append({"role": "user", "content": question})
    turn = {"chat": chat_turn, "responses": responses_turn}[API]
    return next(text for _ in range(3) if (text := turn()) is not None)


report([answer(question) for question in QUESTIONS], usage)
