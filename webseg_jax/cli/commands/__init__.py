"""One module per command, with `add_parser(subparsers)` and the handler `run_NAME_command(arguments)`.

`webseg --help` imports every module, so none imports JAX, NumPy or aiohttp at module level. A handler
calls the lazily imported public functions of `webseg_jax`.
"""
