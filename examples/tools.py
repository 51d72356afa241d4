"""Has the model call a function, then answer from its result. Usage: tools.py [BASE_URL]"""

import json
import sys

from openai import OpenAI

TEMPERATURES = {"Oslo": 4, "Cairo": 31}
TOOL = {
    "type": "function",
    "function": {
        "name": "get_temperature",
        "description": "The temperature in a city, in degrees Celsius.",
        "parameters": {"type": "object", "properties": {"city": {"enum": list(TEMPERATURES)}}, "required": ["city"]},
    },
}

client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="none")
settings = {"model": client.models.list().data[0].id, "tools": [TOOL], "temperature": 0}
messages = [{"role": "user", "content": "How warm is it in Cairo?"}]

# "required" is enforced by a grammar, so even a very small model makes a valid call.
reply = client.chat.completions.create(messages=messages, tool_choice="required", parallel_tool_calls=False, **settings)
messages.append(reply.choices[0].message)
for call in reply.choices[0].message.tool_calls:
    city = json.loads(call.function.arguments)["city"]
    print(f"{call.function.name}({city!r})")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{TEMPERATURES[city]} degrees"})

reply = client.chat.completions.create(messages=messages, tool_choice="none", max_tokens=24, **settings)
print(reply.choices[0].message.content)
