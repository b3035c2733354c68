"""Texts and chats become token ids."""
