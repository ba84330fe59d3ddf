"""Loops that read whatever comes next, with and without a need for it."""

import socket
import sys
from concurrent.futures import Future
from functools import partial

from scenario import main, outside, ready, scenario


def client_that_asks_once():
    server = socket.create_server(("127.0.0.1", 0))
    asks = f"link = socket.create_connection({server.getsockname()}); link.send(b'?')"
    outside(f"import socket, time\n{asks}\nprint()\ntime.sleep(1e6)")
    link, _ = server.accept()
    link.sendall(link.recv(1))
    return server, link


@scenario("unknown", cause="socket_wait", says="no work for it")
def server_has_answered_its_only_client():
    _server, link = client_that_asks_once()
    ready()
    while request := link.recv(1):  # here
        link.sendall(request)


@scenario(cause="socket_wait")
def learner_awaits_its_only_client():
    _server, link = client_that_asks_once()
    ready()
    for step in range(100):
        link.sendall(link.recv(1))  # here


@scenario("unknown", cause="prompt", says="no work for it")
def filter_has_no_input():
    ready()
    for line in sys.stdin:  # here
        print(line.upper())


@scenario(("progressing", "slow"), says="crossed its socket")
def download_checks_for_cancellation():
    serves = (
        "server = socket.create_server(('127.0.0.1', 0)); print(server.getsockname()[1]); link, _ = server.accept()"
    )
    _, port = outside(f"import socket, time\n{serves}\nwhile True: link.send(b'x'); time.sleep(0.1)")
    link, transfer = socket.create_connection(("127.0.0.1", int(port))), Future()
    link.settimeout(60)
    ready()
    for chunk in iter(partial(link.recv, 1), b""):
        if transfer.done():
            break
        sys.stdout.buffer.write(chunk)


if __name__ == "__main__":
    main(globals())
