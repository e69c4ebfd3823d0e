"""The shared memory that the service owns: the arena of frames, and the sample cache's file."""
