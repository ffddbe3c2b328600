"""`python -m mldev`."""

from mldev.cli import main

if __name__ == "__main__":
    main()
