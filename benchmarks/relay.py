"""A TCP relay on loopback whose connections can be throttled, cut, or made to fall silent."""

import contextlib
import socket
import struct
import threading
import time


class Relay:
    def __init__(self, port, piece=1 << 16, pause=0.0):
        """A `pause` after each piece throttles it."""
        self.pause = pause
        self._target, self._piece = ("127.0.0.1", port), piece
        self._server = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.getsockname()[1]}"
        self._open, self._muted, self._threads = set(), set(), []
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self._accepting.join(5)
        self.cut()
        for thread in self._threads:
            thread.join(5)

    def cut(self):
        """End every open connection, wherever it is in a frame. Returns how many there were."""
        ends = list(self._open)
        for end in ends:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)
        return len(ends) // 2

    def mute(self):
        """The open connections stay open and carry nothing, as when a cable is pulled."""
        self._muted |= self._open

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                self._threads.append(threading.Thread(target=self._serve, args=self._server.accept()[:1], daemon=True))
                self._threads[-1].start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as service:
            self._open |= {client, service}
            back = threading.Thread(target=self._copy, args=(client, service), daemon=True)
            back.start()
            self._copy(service, client)
            back.join()
            self._open -= {client, service}

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(self._piece):
                if source not in self._muted:
                    sink.sendall(data)
                if self.pause:
                    time.sleep(self.pause)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
