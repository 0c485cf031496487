"""Asks Sublet about a picture over gRPC. Needs `pip install grpcio grpcio-tools`.

python proto/example.py PICTURE QUESTION [ADDRESS]
"""

import sys
from pathlib import Path
from typing import Any

import grpc


def ask(picture: str, question: str, address: str = "127.0.0.1:8081") -> None:
    # grpcio compiles the file, which it looks for on sys.path: here, beside this script.
    stubs: Any = grpc.protos_and_services("sublet/v1/inference.proto")
    protos, services = stubs
    request = protos.ChatRequest(
        messages=[{"role": "ROLE_USER", "content": [{"image": Path(picture).read_bytes()}, {"text": question}]}],
        options={"max_tokens": 200, "sampling": {"temperature": 0}},
    )
    with grpc.insecure_channel(address) as channel:
        for event in services.InferenceStub(channel).StreamChat(request):
            print(event.delta.content, end="", flush=True)
    print()


if __name__ == "__main__":
    ask(*sys.argv[1:])
