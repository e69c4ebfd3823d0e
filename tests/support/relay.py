"""A relay on the loopback interface that cuts connections to a service."""

import contextlib
import select
import socket
import socketserver
import threading


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        relay, left = self.server, self.server.limit * (1 + self.server.cuts)
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", relay.port)) as service:
            while True:
                ready = select.select([self.request, service], [], [])[0][0]
                if not (data := ready.recv(1 << 16)):
                    return
                if ready is self.request:
                    service.sendall(data)
                    continue
                relay.cuts += len(data) > left
                self.request.sendall(data[:left])
                if (left := left - len(data)) < 0:
                    return


@contextlib.contextmanager
def cutting_relay(port, limit):
    """Cuts a connection after `limit` bytes from the service at `port`, and counts that in `cuts`.

    Each cut adds `limit` for later connections, so that a group of frames gets through in the end.
    """
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay, bind_and_activate=False) as relay:
        relay.request_queue_size = 64
        relay.server_bind()
        relay.server_activate()
        relay.port, relay.limit, relay.cuts, relay.url = port, limit, 0, f"http://127.0.0.1:{relay.server_address[1]}"
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            yield relay
        finally:
            relay.shutdown()
