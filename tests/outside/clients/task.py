"""What each client is asked to do. These programs run in the clients' own environment, which has no kvbaton.

A client finds the server by its usual variables, such as OPENAI_BASE_URL. The arguments are the model and the API.
"""

import json
import sys

MODEL, API = sys.argv[1:]
INSTRUCTIONS = "Look the weather up with the tool. Then answer in one short sentence."
QUESTIONS = ["What is the weather in Paris?", "What is the weather in Oslo?"]
MAX_TOKENS = 100
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

_cities = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    _cities.append(city)
    return {"Paris": "19 degrees", "Oslo": "7 degrees"}.get(city, "No such city")


def report(answers, usage, **more):
    """`usage` is each request's prompt tokens and cached tokens, as the client has read them."""
    print(json.dumps({"cities": _cities, "answers": answers, "usage": usage} | more))
