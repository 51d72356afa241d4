"""Streams a chat answer with the official `openai` package. Usage: chat.py [BASE_URL]"""

import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="none")
model = client.models.list().data[0].id

for chunk in client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_tokens=24,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
