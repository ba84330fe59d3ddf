"""FastAPI under uvicorn and uvloop. /health is probed once a second, and one connection is kept alive."""

import asyncio
import contextlib
import multiprocessing
import os
import queue
import signal
import socket
import threading
import time

from clients import listener_with_users
from scenario import compute, main, ready, scenario, store, thread


def serve(script, background=(), middleware=False, **routes):
    import uvicorn
    from fastapi import FastAPI

    @contextlib.asynccontextmanager
    async def lifespan(app):
        app.state.tasks = [asyncio.create_task(each()) for each in background]
        yield

    app = FastAPI(lifespan=lifespan)
    for name, handler in (routes | {"health": lambda: "ok"}).items():
        app.get(f"/{name}")(handler)
    if middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))
    uvicorn.Server(uvicorn.Config(app, loop="uvloop")).run(sockets=[listener_with_users(script)])


@scenario(cause="lock_cycle", says="2 requests unanswered for", ready=2, live=True)
def locks_behind_a_middleware():
    weights, cache = asyncio.Lock(), asyncio.Lock()

    async def take(outer, inner):
        async with outer:
            while not inner.locked():
                await asyncio.sleep(0.01)
            ready()
            async with inner:  # here
                pass

    async def generate():
        await take(cache, weights)

    async def load():
        await take(weights, cache)

    serve("later('/generate'); later('/load')", middleware=True, generate=generate, load=load)


@scenario("idle", live=True)
def long_poll_and_open_stream():
    news = asyncio.Event()

    async def poll():
        ready()
        await asyncio.wait_for(news.wait(), 600)

    async def events():
        from fastapi.responses import StreamingResponse

        async def lines():
            yield "hello\n"
            await news.wait()

        return StreamingResponse(lines())

    serve("later('/events'); later('/poll')", middleware=True, poll=poll, events=events)


@scenario("unknown", says="request is lost, or is a long poll")
def request_awaits_an_event():
    news = asyncio.Event()

    async def poll():
        ready()
        await news.wait()

    serve("later('/poll')", poll=poll)


def batching(script, model):
    waiting = asyncio.Queue()

    async def batcher():
        while True:
            prompt, answer = await waiting.get()
            answer.set_result(await model(prompt))

    async def generate(prompt: int):
        answer = asyncio.get_running_loop().create_future()
        waiting.put_nowait((prompt, answer))
        ready()
        return await answer  # here

    serve(script, [batcher], generate=generate)


@scenario(cause="queue_starved", says="ended with ZeroDivisionError", live=True)
def batcher_died():
    async def model(prompt):
        return 1 / prompt

    batching("later('/generate?prompt=0')", model)


@scenario("progressing")
def batcher_works_on_a_long_request():
    async def model(prompt):
        for token in range(10**6):
            await asyncio.sleep(0.05)

    batching("later('/generate?prompt=0')", model)


@scenario("progressing")
def many_quick_requests():
    async def generate():
        return "text"

    serve("ready()\nwhile True: ask('/generate').close(); time.sleep(0.005)", generate=generate)


@scenario("progressing")
def requests_to_a_slow_store():
    port = store(10**6, 0.3)

    async def generate():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"question")
        await reader.read(64)
        writer.close()

    serve("ready()\nwhile True: ask('/generate').close()", generate=generate)


@scenario(cause="socket_wait", says="1 request unanswered for")
def request_to_a_silent_store():
    import httpx

    port = store()

    async def generate():
        async with httpx.AsyncClient(timeout=None, trust_env=False) as client:
            ready()
            await client.get(f"http://127.0.0.1:{port}")  # here

    serve("later('/generate')", generate=generate)


@scenario(cause="lock_cycle", says="1 request unanswered for")
def plain_handler_takes_its_lock_again():
    lock = threading.Lock()

    def generate():
        with lock:
            ready()
            with lock:  # here
                pass

    serve("later('/generate')", generate=generate)


@scenario(cause="queue_starved", says="ZeroDivisionError")
def engine_thread_died():
    waiting = queue.Queue()

    def engine():
        while True:
            prompt, loop, answer = waiting.get()
            loop.call_soon_threadsafe(answer.set_result, 1 / prompt)

    async def generate(prompt: int):
        answer = asyncio.get_running_loop().create_future()
        waiting.put((prompt, answer.get_loop(), answer))
        worker.join()
        ready()
        return await answer  # here

    worker = thread(engine)
    serve("later('/generate?prompt=0')", generate=generate)


def with_an_engine(script, step):
    questions, answers = multiprocessing.Queue(), multiprocessing.Queue()

    def engine():
        while True:
            answers.put(step(questions.get()))

    def generate():
        questions.put("prompt")
        return answers.get()  # here

    multiprocessing.get_context("fork").Process(target=engine).start()
    serve(script, generate=generate)


@scenario(cause="child_died", says="killed by SIGKILL")
def engine_process_was_killed():
    with_an_engine("later('/generate')", lambda prompt: (ready(), os.kill(os.getpid(), signal.SIGKILL)))


@scenario(cause="socket_wait")
def engine_process_waits_on_a_socket():
    port = store()

    def step(prompt):
        with socket.create_connection(("127.0.0.1", port)) as server:
            ready()
            server.recv(1)  # here

    with_an_engine("later('/generate')", step)


@scenario("progressing")
def engine_process_computes():
    def step(prompt):
        ready()
        for token in range(10**9):
            compute(0.02)

    with_an_engine("later('/generate')", step)


@scenario("idle")
def engine_process_has_nothing_to_do():
    with_an_engine("ask('/generate'); ready()", str)


@scenario("idle")
def background_tasks_wait():
    port = store()

    async def subscribe():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        ready()
        async for line in reader:
            print(line)

    async def sweep():
        while True:
            await asyncio.sleep(0.3)
            print("swept at", time.time())

    serve("", [subscribe, sweep])


def two_workers():
    """Each of uvicorn's workers calls it."""
    from fastapi import FastAPI

    app, lock = FastAPI(), threading.Lock()

    @app.get("/generate")
    async def generate():
        with lock:
            ready()
            with lock:  # here
                pass

    app.get("/health")(lambda: "ok")
    return app


def supervise(script):
    import uvicorn

    uvicorn.run("on_uvicorn:two_workers", factory=True, workers=2, fd=listener_with_users(script).detach())


@scenario(cause="lock_cycle")
def one_of_two_workers_blocks_its_loop():
    supervise("later('/generate')")


@scenario("idle")
def two_workers_have_nothing_to_do():
    supervise("[ask('/health') for _ in range(20)]; time.sleep(3); ready()")


@scenario(cause="socket_wait", says="unanswered")
def stream_waits_for_a_thread_on_a_socket():
    port = store()

    async def generate():
        from fastapi.responses import StreamingResponse

        tokens, loop = asyncio.Queue(), asyncio.get_running_loop()

        def decode():
            loop.call_soon_threadsafe(tokens.put_nowait, "first")
            with socket.create_connection(("127.0.0.1", port)) as server:
                ready()
                server.recv(1)  # here

        async def stream():
            while token := await tokens.get():
                yield token

        thread(decode)
        return StreamingResponse(stream())

    serve("later('/generate')", generate=generate)


@scenario("unknown", cause="socket_wait", says="1 request unanswered for")
def one_request_stalls_among_many():
    port = store()

    def fetch():
        with socket.create_connection(("127.0.0.1", port)) as server:
            ready()
            server.recv(1)  # here

    async def generate():
        return "text"

    serve("later('/fetch')\nwhile True: ask('/generate').close(); time.sleep(0.003)", fetch=fetch, generate=generate)


if __name__ == "__main__":
    main(globals())
