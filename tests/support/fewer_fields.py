"""A hook for schemathesis. Its bodies set so many fields that nearly all contradict themselves, and reach no worker."""

import random

import schemathesis

NEEDED = {"prompt": "Hi", "input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
NEEDS = {"/v1/completions": "prompt", "/v1/responses": "input"}


@schemathesis.hook
def map_body(context, body):
    """Keeps up to three of the fields, beside a plain prompt."""
    name = NEEDS.get(context.operation.path, "messages")
    kept = random.Random(repr(body)).sample(sorted(body), min(3, len(body)))
    return {name: NEEDED[name]} | {field: body[field] for field in kept}
