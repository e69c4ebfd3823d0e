"""A module for each command, with `run(arguments) -> exit status`, and beside them the parts of `check`."""
