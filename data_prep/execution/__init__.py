"""Threads, processes, progress reporting and multi-host coordination."""
