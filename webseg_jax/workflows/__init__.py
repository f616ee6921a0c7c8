"""The function behind each command."""
