"""Datasets in memory and on disk: records, manifests, validation and sampling."""
