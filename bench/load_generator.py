"""A closed-loop HTTP load generator: each keep-alive connection sends its next request when a response arrives."""

import itertools
import json
import re
import selectors
import socket
import time

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)\r\n(?:.+\r\n)*\r\n")


def encode_request(session, k):
    body = json.dumps({"sessions": [session], "k": k}).encode()
    headers = f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"POST /recommend HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


def generate_load(port, requests, connection_count, seconds):
    """Cycle through `requests` against a loopback `port`. Return each latency in seconds, and the elapsed time."""
    requests, latencies, buffers, send_times = itertools.cycle(requests), [], {}, {}

    def send_request(connection):
        buffers[connection], send_times[connection] = b"", time.perf_counter()
        connection.sendall(next(requests))

    with selectors.DefaultSelector() as selector:
        start_time = time.perf_counter()
        for _ in range(connection_count):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ)
            send_request(connection)
        while selector.get_map():
            if not (events := selector.select(60)):
                raise TimeoutError("the server sent no response for 60 s")
            for key, _ in events:
                connection = key.fileobj
                if not (data := connection.recv(65536)):
                    raise ConnectionError("the server closed a connection")
                buffers[connection] = response = buffers[connection] + data
                if not (match := _CONTENT_LENGTH.search(response)) or len(response) < match.end() + int(match[1]):
                    continue
                if not response.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"a request failed: {response[:500]!r}")
                latencies.append((now := time.perf_counter()) - send_times[connection])
                if now < start_time + seconds:
                    send_request(connection)
                else:
                    selector.unregister(connection)
                    connection.close()
        return latencies, time.perf_counter() - start_time
