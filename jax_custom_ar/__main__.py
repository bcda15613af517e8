"""`python -m jax_custom_ar`."""

import sys

from jax_custom_ar._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
