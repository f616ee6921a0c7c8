"""Image search and rate-limited downloads. `crawler.Crawler` is the entry point; see docs/web.md."""
