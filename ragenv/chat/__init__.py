"""Chats: their messages, the formats of replies, and how a model's template turns them into tokens."""
