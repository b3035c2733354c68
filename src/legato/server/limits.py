"""What one request may ask of the server. docs/server.md states the same numbers."""

MAX_BODY_BYTES = 4 * 2**20
MAX_BRACKETS = 2**17  # parsing holds the GIL, and lists and objects are what makes it slow
MAX_NESTING = 64
MAX_CHOICES = 128  # `n` times the number of prompts
MAX_REPEATED_TOKENS = 2**22  # of the prompts, in the reply: once for each choice and each rank of logprobs
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256

LARGE_BODY_BYTES = 64 * 2**10  # larger bodies are prepared apart, so that small ones never wait for them
MAX_LARGE_BODIES = 64  # waiting for that
