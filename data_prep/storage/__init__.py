"""Files, object stores, locks and templates."""
