"""Uses the gRPC service through kvbaton's own client. Usage: grpc_client.py [ADDRESS]"""

import sys

import kvbaton

with kvbaton.Client(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as client:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for piece in client.stream(messages=question, temperature=0, max_tokens=24):
        print(piece.text, end="", flush=True)
    print()

    # Any answer can be replayed from its seed, and the repeat finds its prompt in the cache.
    first = client.generate(prompt="Once upon a time", max_tokens=8)
    again = client.generate(prompt="Once upon a time", max_tokens=8, seed=first.seed)
    print(f"replayed: {again.text == first.text}")
    print(f"cached: {again.usage.cached_tokens} of {again.usage.prompt_tokens} prompt tokens")
