"""What one request may ask of the router. Each is well above what real clients send; docs/api.md lists them."""

BODY_BYTES = 16 << 20
JSON_DEPTH = 64
JSON_VALUES = 1 << 20
JSON_STRUCTURES = 1 << 17  # arrays, objects, keys and strings, which cost several times what a number does
JSON_KEY_CHARS = 1 << 16
JSON_NUMBER_CHARS = 128  # the time to read and write one grows as the square of its length
FIELDS = 1024  # in an object whose fields are the API's
DOCUMENT_VALUES = 1 << 15  # in schemas, tools' arguments and template variables together, which are written out again
PROMPT_CHARS = 4 << 20
PROMPT_TOKENS = 1 << 20  # in all of a request's prompts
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
LISTED_TOKEN_BYTES = 64  # what one of them comes to in memory
COPIED_BYTES = 16 << 20  # the grammar, biases and stops, of which each prompt's job has a copy
HELD_TOKENS = 1 << 20  # in an answer that is not streamed, with echoes and the likeliest tokens beside each
HELD_CHARS = 16 << 20  # in an answer that is not streamed; in echoes; in the text of /detokenize
ANSWER_BYTES = 64 << 20  # as written: an answer that is not streamed, or one event of a stream
