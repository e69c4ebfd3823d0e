"""Grain: a MapDataset, batched in worker processes."""

import grain
from absl import flags
from common import JOB, WORKERS, Samples, drive

if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    dataset = grain.MapDataset.source(Samples()).shuffle(0).repeat().batch(JOB.batch)
    dataset = dataset.to_iter_dataset(
        grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    )  # as advised for data in memory
    drive(dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=2)))
