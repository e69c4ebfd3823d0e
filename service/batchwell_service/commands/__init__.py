"""One module for each command, with `run(arguments) -> exit status`, and the helper modules of `check`."""
