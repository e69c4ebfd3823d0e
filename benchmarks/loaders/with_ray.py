"""Ray Data on a cluster of its own: shuffled ids, which a pool of two actors turns into batches."""

import common
import numpy as np
import ray
from common import JOB, WORKERS, Samples, drive


class Read:
    def __init__(self):
        self.samples, self.order = Samples(), np.random.default_rng(0).permutation(JOB.samples)

    def __call__(self, batch):
        ids = self.order[batch["id"] % JOB.samples]
        return {"image": np.stack([self.samples[id][0] for id in ids.tolist()]), "id": ids}


ray.cloudpickle.register_pickle_by_value(common)
ray.init(
    num_cpus=WORKERS + 1, include_dashboard=False, object_store_memory=2 << 30, log_to_driver=False
)  # one for its own tasks
ray.data.DataContext.get_current().enable_progress_bars = False
per_block = 1 if JOB.work == "phone" else 4
dataset = ray.data.range(4000 * JOB.batch * per_block, override_num_blocks=4000)
dataset = dataset.map_batches(Read, batch_size=JOB.batch * per_block, compute=ray.data.ActorPoolStrategy(size=WORKERS))
drive((batch["image"], batch["id"]) for batch in dataset.iter_batches(batch_size=JOB.batch, prefetch_batches=2))
