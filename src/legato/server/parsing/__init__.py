"""A reply's text becomes reasoning, content and tool calls, as it arrives and for any API dialect."""
