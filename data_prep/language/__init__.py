"""Text processing: search queries, captions, tags from captions, and caption similarity."""
