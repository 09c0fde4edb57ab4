"""Conversations: their text, their tokens, and which of those the assistant wrote."""
