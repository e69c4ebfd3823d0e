"""The `audio` source, and the layouts that it reads."""

from batchwell_workers.sources.audio.source import AudioSource as AudioSource
