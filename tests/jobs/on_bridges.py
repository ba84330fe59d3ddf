"""Libraries that call a coroutine from plain code, and anyio's locks and streams."""

import asyncio
import json
import multiprocessing
import socket

from scenario import main, outside, ready, scenario, store

TRICKLE = """
import socket, time
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
client, _ = server.accept()
client.recv(4096)
client.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 100000000\\r\\n\\r\\n")
for _ in range({pieces}):
    client.sendall(bytes(10_000)); time.sleep(0.05)
time.sleep(1e6)
"""


def download(pieces):
    import fsspec

    files, port = fsspec.filesystem("http"), outside(TRICKLE.format(pieces=pieces))[1]
    ready()
    files.cat_file(f"http://127.0.0.1:{port}/shard")  # here


@scenario(cause="socket_wait", says="a coroutine")
def fsspec_body_stalls():
    download(1)


@scenario("progressing")
def fsspec_body_trickles():
    download(10_000)


@scenario(cause="lock_abandoned", says="did not survive a fork")
def fsspec_loop_left_at_fork():
    from fsspec import asyn

    def work(loop):
        ready()
        asyn.sync(loop, asyncio.sleep, 0)  # here

    loop = asyn.get_loop()
    asyn.sync(loop, asyncio.sleep, 0)
    child = multiprocessing.get_context("fork").Process(target=work, args=(loop,))
    child.start()
    child.join()


async def ask(port):
    import anyio

    link = await anyio.connect_tcp("127.0.0.1", port)
    ready()
    return await link.receive()  # here


@scenario(cause="socket_wait")
def portal_waits_on_a_socket():
    from anyio.from_thread import start_blocking_portal

    with start_blocking_portal() as portal:
        portal.call(ask, store())


@scenario(cause="socket_wait", says="a memory stream's receive()")
def sender_of_a_stream_waits_on_a_socket():
    import anyio

    async def produce(sender, port):
        await sender.send(await ask(port))

    async def consume():
        sender, receiver = anyio.create_memory_object_stream()
        producer = asyncio.create_task(produce(sender, store()))
        async for _ in receiver:
            pass
        await producer

    anyio.run(consume)


@scenario(cause="lock_cycle", says="an anyio lock", ready=2)
def two_anyio_locks():
    import anyio

    async def take(outer, inner):
        async with outer:
            await anyio.sleep(0)
            ready()
            async with inner:  # here
                pass

    async def cross(first, second):
        async with anyio.create_task_group() as group:
            group.start_soon(take, first, second)
            group.start_soon(take, second, first)

    anyio.run(cross, anyio.Lock(), anyio.Lock())


@scenario(cause="lock_cycle", says="an executor")
def worker_thread_needs_a_worker_thread():
    import anyio
    from anyio import from_thread, to_thread

    async def inner():
        ready()
        await to_thread.run_sync(int)  # here

    async def outer():
        to_thread.current_default_thread_limiter().total_tokens = 1
        await to_thread.run_sync(lambda: from_thread.run(inner))

    anyio.run(outer)


def post(sent_share):
    """Serve one request, of whose body this share is sent, behind a middleware that takes what has come."""
    import uvicorn
    from starlette.requests import Request

    async def app(scope, receive, send):
        await receive()
        ready()
        await Request(scope, receive).json()  # here

    listener, body = socket.create_server(("127.0.0.1", 0)), json.dumps({"text": "abc"})
    request = f"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body[: int(len(body) * sent_share)]}"
    client = f"link = socket.create_connection({listener.getsockname()}); link.sendall({request.encode()})"
    outside(f"import socket, time; {client}; print(); time.sleep(1e6)")
    uvicorn.Server(uvicorn.Config(app, lifespan="off")).run(sockets=[listener])


@scenario(("hung", "unknown"), cause="queue_starved", says="was already read")
def body_is_read_twice():
    post(1)


@scenario(("idle", "unknown"), says="waits for a request")
def body_is_still_to_come():
    post(0.5)


if __name__ == "__main__":
    main(globals())
