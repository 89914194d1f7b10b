"""`python -m advprob_jax` is the `advprob` command."""

from advprob_jax.cli import main

if __name__ == "__main__":
    main()
