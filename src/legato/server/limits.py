"""What one request may ask of the server. docs/server.md states the same numbers."""

MAX_BODY_BYTES = 4 * 2**20
MAX_MARKS = {"[{:": 2**17, ",": 2**19}  # the time to parse goes by values, above all objects and keys
MAX_NESTING = 64
MAX_CHOICES = 128  # `n` times the number of prompts
MAX_REPEATED_TOKENS = 2**22  # of the prompts, in the reply: once for each choice and each rank of logprobs
MAX_SCHEMA_CHARACTERS = 2**18  # llguidance reads a schema with the GIL held
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024  # in `stop_token_ids` or `logit_bias`, which each launch of a batch goes through

BYTES_AT_ONCE, VALUES_AT_ONCE = 2**19, 2**15  # the most to parse with the GIL held, which pauses all streams
TINY_BODY_BYTES = 4 * 2**10  # up to here, preparing a plain request is quicker than handing it to a thread
LARGE_BODY_BYTES = 64 * 2**10  # larger bodies are prepared apart, so that small ones never wait for them
MAX_LARGE_BODIES = 64  # waiting for that
