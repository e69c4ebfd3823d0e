"""The service process, which runs the event loop. It never opens data, decodes a sample or imports user code."""
