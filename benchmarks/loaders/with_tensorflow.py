"""tf.data: as a service with two worker processes, or in the trainer's process, there with cache() too."""

import subprocess
import sys

import tensorflow as tf
from common import JOB, WORKERS, drive, files, stored

service = tf.data.experimental.service


def decoded(path, id):
    return tf.io.decode_jpeg(tf.io.read_file(path), 3), id


def box(shape):
    whole = tf.constant([[[0.0, 0.0, 1.0, 1.0]]])
    start, size, _ = tf.image.sample_distorted_bounding_box(
        shape, whole, min_object_covered=0, aspect_ratio_range=(3 / 4, 4 / 3), area_range=(0.08, 1), max_attempts=10
    )
    return start, size


def finished(image):
    return tf.image.random_flip_left_right(tf.cast(tf.image.resize(image, (224, 224)), tf.uint8))


def cropped_as_decoded(path, id):
    data = tf.io.read_file(path)
    start, size = box(tf.image.extract_jpeg_shape(data))
    return finished(tf.io.decode_and_crop_jpeg(data, tf.concat([start[:2], size[:2]], 0), 3)), id


def phone(path, id):
    return tf.cast(tf.image.resize(decoded(path, id)[0], (256, 341), "area")[16:240, 58:282], tf.uint8), id


def pipeline():
    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    if JOB.work == "rows":  # it reads no HDF5, so these come from memory
        rows = tf.constant(stored()[:])
        return (
            tf.data.Dataset.range(JOB.samples)
            .shuffle(JOB.samples)
            .repeat()
            .batch(JOB.batch)
            .map(lambda ids: (tf.gather(rows, ids), ids), **parallel)
        )
    if JOB.work == "tensors":  # it reads a file only in order
        rows = tf.data.FixedLengthRecordDataset(JOB.path, stored()[0].nbytes, stored().offset).enumerate().repeat()
        return rows.batch(JOB.batch).map(
            lambda ids, data: (tf.reshape(tf.io.decode_raw(data, tf.uint8), (-1, 224, 224, 3)), ids), **parallel
        )
    paths = tf.data.Dataset.from_tensor_slices((files(), tf.range(JOB.samples)))
    if JOB.variant == "cache":
        images = paths.map(decoded, **parallel).cache().shuffle(1000).repeat()
        return images.map(lambda image, id: (finished(tf.slice(image, *box(tf.shape(image)))), id), **parallel).batch(
            JOB.batch
        )
    return (
        paths.shuffle(JOB.samples)
        .repeat()
        .map(phone if JOB.work == "phone" else cropped_as_decoded, **parallel)
        .batch(JOB.batch)
    )


if len(sys.argv) > 1:
    service.WorkerServer(service.WorkerConfig(sys.argv[1], worker_address="127.0.0.1:%port%")).join()
dataset = pipeline()
if JOB.variant == "service":
    dispatcher = service.DispatchServer()
    for _ in range(WORKERS):
        subprocess.Popen([sys.executable, *sys.argv, dispatcher.target.partition("://")[2]])
    dataset = dataset.prefetch(1).apply(
        service.distribute(service.ShardingPolicy.OFF, dispatcher.target, compression=None)
    )
drive(dataset.prefetch(2))
