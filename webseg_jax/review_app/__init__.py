"""The local web application of `webseg review`. Only `predictions` imports JAX."""
