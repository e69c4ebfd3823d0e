"""The work of graphs.py's three-node chain, and the same chain in Mosec and LitServe: chain.py PEER PORT."""

import sys

import numpy as np


def step(request):
    """Each node makes a new message of the same size."""
    if "tensor" in request:
        return {"tensor": request["tensor"] + np.float32(1)}
    return {"count": request["count"] + 1, "text": request["text"]}


def from_bytes(body):
    return {"tensor": np.frombuffer(body, np.float32)}


if sys.argv[1:2] == ["mosec"]:
    import mosec

    class Step(mosec.Worker):
        def deserialize(self, data):
            return super().deserialize(data) if data[:1] == b"{" else from_bytes(data)

        def serialize(self, data):
            return data["tensor"].tobytes() if "tensor" in data else super().serialize(data)

        def forward(self, data):
            return step(data)

    if __name__ == "__main__":
        server = mosec.Server()
        for _ in range(3):
            server.append_worker(Step, num=1)
        server.run()

if sys.argv[1:2] == ["litserve"]:
    import litserve
    from fastapi import Request, Response

    class Small(litserve.LitAPI):
        """LitServe has no chain of processes, so all three steps run in its one worker."""

        def setup(self, device):
            pass

        def predict(self, request):
            return step(step(step(request)))

    class Large(Small):
        def decode_request(self, request: Request):
            return from_bytes(request["tensor"].file.read())

        def encode_response(self, output):
            return Response(output["tensor"].tobytes())

    if __name__ == "__main__":
        api = (Large if sys.argv[3] == "large" else Small)(api_path="/inference")
        server = litserve.LitServer(api, accelerator="cpu", fast_queue=sys.argv[4] == "zmq")
        server.run("127.0.0.1", int(sys.argv[2]), log_level="error", generate_client_file=False)
