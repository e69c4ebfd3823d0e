"""`serve()` and `local()`: starting a service as a child process, and sending it the script's objects."""
