"""Sends the requests on stdin, one line of hex each, and prints the replies. Runs on Python 3.6."""

import sys

import grpc

channel = grpc.insecure_channel(f"localhost:{sys.argv[1]}", [("grpc.enable_http_proxy", 0)])
exchange = channel.unary_unary("/communicator_objects.UnityToExternalProto/Exchange")
for line in sys.stdin:
    print(exchange(bytes.fromhex(line.strip()), timeout=60).hex(), flush=True)
