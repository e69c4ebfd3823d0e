"""No loader at all: NumPy in the trainer's process. And a bare TCP socket, which only moves bytes."""

import os
import socket

import numpy as np
from common import JOB, drive, stored


def indexed():
    rows, rng = np.array(stored()), np.random.default_rng(0)
    while True:
        for ids in np.array_split(rng.permutation(JOB.samples), JOB.samples // JOB.batch):
            yield rows[ids], ids


def received():
    batch = np.array(stored()[: JOB.batch])
    with socket.create_server(("127.0.0.1", 0)) as server:
        if not os.fork():
            sender = socket.create_connection(server.getsockname())
            while True:
                sender.sendall(batch.reshape(-1))
        with server.accept()[0] as connection:
            while connection.recv_into(batch.reshape(-1), 0, socket.MSG_WAITALL):
                yield batch, np.arange(JOB.batch)


drive(received() if JOB.variant == "socket" else indexed())
