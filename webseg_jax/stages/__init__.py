"""Stage functions: `function(context, *inputs, **settings)` returns a dataset, a model or a JSON value."""
