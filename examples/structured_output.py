"""Gets an answer that is sure to fit a pydantic model. Usage: structured_output.py [BASE_URL]"""

import sys

from openai import OpenAI
from pydantic import BaseModel, Field


class City(BaseModel):
    name: str = Field(max_length=20)
    country: str = Field(max_length=20)


client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="none")
answer = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Give the name and the country of the city of Paris, as JSON."}],
    response_format=City,
    temperature=0,
)
print(repr(answer.choices[0].message.parsed))
