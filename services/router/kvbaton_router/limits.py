"""What one request may ask of the router. Each is well above what real clients send; docs/api.md lists them."""

BODY_BYTES = 16 << 20
JSON_DEPTH = 64
JSON_VALUES = 1 << 20
JSON_STRUCTURES = 1 << 18  # arrays, objects and keys, which cost several times what a number does
PROMPT_CHARS = 4 << 20  # tokenising takes over 100 bytes of memory for each
MESSAGES = 16384
PROMPTS = 1024
N = 128
CHOICES = 4096  # prompts times n
STOP_STRINGS = 64
STOP_STRING_CHARS = 1024
LISTED_TOKENS = 4096  # in logit_bias, and in stop_token_ids: each costs a worker time at every token
TOP_LOGPROBS = 20
CACHE_SALT_CHARS = 1024
TOOLS = 512
GRAMMAR_BYTES = 256 << 10
COPIED_BYTES = 64 << 20  # the grammar, biases and stops, of which each prompt's job has a copy
HELD_TOKENS = 1 << 20  # in an answer that is not streamed, with echoes and the likeliest tokens beside each
