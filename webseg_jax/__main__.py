"""`python -m webseg_jax` is the `webseg` command."""

from webseg_jax.cli import run_console_script

if __name__ == "__main__":
    run_console_script()
