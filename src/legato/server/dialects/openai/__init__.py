"""OpenAI's dialect: its requests become the engine's, and the engine's events become its replies."""
