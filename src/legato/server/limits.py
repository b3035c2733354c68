"""What one request may ask of the server. docs/server.md states the same numbers."""

MAX_BODY_BYTES = 8 * 2**20
MAX_NESTING = 64
MAX_CHOICES = 128  # `n` times the number of prompts
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256

LARGE_BODY_BYTES = 64 * 2**10  # larger bodies are prepared apart, so that small ones never wait for them
MAX_LARGE_BODIES = 64  # waiting for that
