"""Rendering of HTML and SVG templates, with all values escaped."""

import importlib.resources
from typing import Any

import jinja2
from etils import epath

from data_prep.storage import files


def render_template(path: epath.Path, package: str, *, template_name: str = "", **values: Any) -> None:
    """Renders `<template_name or path.name>.jinja` of `package` with `values`, and writes it to `path`."""
    source = (importlib.resources.files(package) / f"{template_name or path.name}.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    files.write_bytes(path, environment.from_string(source).render(**values).encode(errors="replace"))
