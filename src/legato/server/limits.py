"""What one request may ask of the server. docs/server.md states the same numbers."""

MAX_BODY_BYTES = 4 * 2**20
# Parsing holds the GIL, for a time that goes by the number of values and above all of objects and keys.
MAX_MARKS = {"[{:": 2**17, ",": 2**19}
MAX_NESTING = 64
MAX_CHOICES = 128  # `n` times the number of prompts
MAX_REPEATED_TOKENS = 2**22  # of the prompts, in the reply: once for each choice and each rank of logprobs
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024  # in `stop_token_ids` or `logit_bias`, which each launch of a batch goes through

TINY_BODY_BYTES = 4 * 2**10  # up to here, preparing a plain request is quicker than handing it to a thread
LARGE_BODY_BYTES = 64 * 2**10  # larger bodies are prepared apart, so that small ones never wait for them
MAX_LARGE_BODIES = 64  # waiting for that
