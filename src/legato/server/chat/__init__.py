"""Chats, in no API's terms: messages, tools and sampling in; text, reasoning and calls out."""
