"""The `images` source, and the layouts that it reads."""

from batchwell_workers.sources.images.source import ImagesSource as ImagesSource
