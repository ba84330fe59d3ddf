"""asyncio's tasks. LOOP=uvloop runs them on that loop, and LOOP=python with the tasks that are written in Python."""

import asyncio
import multiprocessing
import os
import queue
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

from scenario import compute, main, outside, ready, scenario, store, thread

HEALTHY = ("progressing", "slow")


def run(coroutine):
    if os.environ.get("LOOP") == "uvloop":
        import uvloop

        return uvloop.run(coroutine)
    if os.environ.get("LOOP") == "python":
        asyncio.tasks.Task = asyncio.tasks._PyTask
    return asyncio.run(coroutine)


async def ticker():
    count = 0
    while True:
        count += 1
        print("tick", count, flush=True)
        await asyncio.sleep(0.2)


async def when_settled():
    """Once the other tasks have come to their waits."""
    for _ in range(20):
        await asyncio.sleep(0)
    ready()


@scenario(cause="lock_cycle", waits_in="threading", proven=False, says="2 tasks wait for each other")
def two_locks():
    async def take(outer, inner):
        async with outer:
            await asyncio.sleep(0)
            async with inner:  # here
                pass

    async def both():
        first, second = asyncio.Lock(), asyncio.Lock()
        await asyncio.gather(take(first, second), take(second, first), ticker(), when_settled())

    run(both())


@scenario(HEALTHY)
def two_locks_in_one_order():
    async def take(outer, inner, done):
        while True:
            async with outer:
                async with inner:
                    await asyncio.sleep(0.1)
                    done.append(None)

    async def both():
        first, second, done = asyncio.Lock(), asyncio.Lock(), []
        await asyncio.gather(take(first, second, done), take(first, second, done), ticker(), when_settled())

    run(both())


@scenario(cause="lock_cycle", says="waits for a lock that it holds itself")
def own_lock_again():
    async def refresh(lock):
        async with lock:  # here
            pass

    async def get():
        lock = asyncio.Lock()
        async with lock:
            ready()
            await asyncio.wait_for(refresh(lock), 3600)

    run(get())


@scenario(cause="lock_abandoned")
def semaphore_is_leaked():
    async def fetch(slots, number):
        await slots.acquire()  # here
        if number < 2:
            return
        slots.release()

    async def all_of_them():
        slots = asyncio.Semaphore(2)
        await asyncio.wait(
            [asyncio.ensure_future(each) for each in (*(fetch(slots, n) for n in range(9)), when_settled())]
        )

    run(all_of_them())


@scenario(HEALTHY)
def semaphore_paces_many_tasks():
    async def fetch(slots):
        async with slots:
            await asyncio.sleep(0.2)

    async def all_of_them():
        slots = asyncio.Semaphore(2)
        await asyncio.gather(when_settled(), *(fetch(slots) for _ in range(1000)))

    run(all_of_them())


@scenario("unknown")
def holder_sleeps():
    async def use(lock):
        await lock.acquire()
        await asyncio.sleep(50)
        lock.release()

    async def both():
        lock = asyncio.Lock()
        holder = asyncio.ensure_future(use(lock))
        await when_settled()
        async with lock:
            pass

    run(both())


async def divide(jobs, pause_s=0):
    while True:
        1 / await jobs.get()
        await asyncio.sleep(pause_s)
        jobs.task_done()


@scenario(cause="queue_starved", says="ended with ZeroDivisionError")
def worker_died():
    async def feed():
        jobs = asyncio.Queue()
        others = [asyncio.ensure_future(each) for each in (divide(jobs), divide(jobs), ticker(), when_settled())]
        for number in (2, 1, 0, 4):
            jobs.put_nowait(number)
        await jobs.join()  # here

    run(feed())


@scenario(HEALTHY)
def one_worker_died_and_another_works():
    async def feed():
        jobs = asyncio.Queue()
        others = [asyncio.ensure_future(each) for each in (divide(jobs, 0.1), divide(jobs, 0.1), when_settled())]
        for number in range(10**4):
            jobs.put_nowait(number)
        await jobs.join()

    run(feed())


@scenario(cause="queue_starved", says="Queue.get()")
def producer_sent_no_end_marker():
    async def consume(items):
        while await items.get():  # here
            pass

    async def both():
        items = asyncio.Queue()
        await asyncio.gather(consume(items), items.put(1), ticker(), when_settled())

    run(both())


@scenario(cause="socket_wait", waits_in="threading", says="silent for")
def producer_waits_on_a_socket():
    async def produce(items, port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        ready()
        await items.put(await reader.readline())  # here

    async def consume(port):
        items = asyncio.Queue()
        others = [asyncio.ensure_future(each) for each in (produce(items, port), ticker())]
        await items.get()

    run(consume(store()))


@scenario(HEALTHY)
def downloads_slowly():
    async def download(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        ready()
        while True:
            writer.write(b"more")
            await reader.read(64)

    run(download(store(10**6, 0.2)))


@scenario(cause="lock_cycle", says="blocks the event loop")
def blocks_on_its_own_loop():
    async def answer():
        return 42

    async def ask():
        other = asyncio.ensure_future(ticker())
        await when_settled()
        asyncio.run_coroutine_threadsafe(answer(), asyncio.get_running_loop()).result()  # here

    run(ask())


@scenario(cause="socket_wait", says="waits for a future run by")
def executor_waits_on_a_socket():
    def fetch(port):
        with socket.create_connection(("127.0.0.1", port)) as server:
            ready()
            server.recv(1)  # here

    async def ask(port):
        other = asyncio.ensure_future(ticker())
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, fetch, port))

    run(ask(store()))


def count_for_ever():
    ready()
    for step in range(10**9):
        compute(0.02)


@scenario("progressing")
def executor_computes():
    async def ask():
        await asyncio.get_running_loop().run_in_executor(None, count_for_ever)

    run(ask())


@scenario("progressing")
def process_pool_computes():
    async def ask():
        await asyncio.get_running_loop().run_in_executor(ProcessPoolExecutor(1), count_for_ever)

    run(ask())


@scenario(cause="sleeping")
def polls_a_flag():
    async def wait(state):
        ready()
        while not state["done"]:  # here
            await asyncio.sleep(0.1)  # here

    run(wait({"done": False}))


@scenario(HEALTHY)
def polls_a_task_that_works():
    async def work():
        for step in range(10**6):
            await asyncio.sleep(0.1)

    async def wait():
        task = asyncio.ensure_future(work())
        ready()
        while not task.done():
            await asyncio.sleep(0.1)

    run(wait())


@scenario(HEALTHY)
def parks_while_callbacks_work():
    done = []

    def step(loop):
        done.append(None)
        loop.call_later(0.1, step, loop)

    async def park():
        step(asyncio.get_running_loop())
        ready()
        await asyncio.Event().wait()

    run(park())


@scenario("unknown")
def timer_will_set_the_event():
    async def wait():
        event = asyncio.Event()
        asyncio.get_running_loop().call_later(50, event.set)
        ready()
        await event.wait()

    run(wait())


@scenario(cause="prompt", no_line="the child's code is a string")
def child_waits_at_a_prompt():
    async def call():
        code = "import scenario; scenario.ready(); input()"
        variables = dict(os.environ, PYTHONPATH=os.path.dirname(__file__))
        child = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stdout=-1, env=variables)
        await child.communicate()

    run(call())


@scenario(cause="lock_cycle")
def thread_waits_for_a_deadlocked_task():
    async def take_twice(loop):
        lock = asyncio.Lock()
        async with lock:
            ready()
            async with lock:  # here
                pass

    wait_for_a_task(take_twice)


def wait_for_a_task(work):
    loop = asyncio.new_event_loop()
    thread(loop.run_forever)
    asyncio.run_coroutine_threadsafe(work(loop), loop).result()


@scenario(cause="lock_cycle", says="blocks the event loop")
def thread_waits_for_a_task_that_blocks():
    async def ask(loop):
        ready()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()  # here

    wait_for_a_task(ask)


@scenario(HEALTHY)
def thread_waits_for_a_task_that_never_yields():
    async def work(loop):
        ready()
        for step in range(10**9):
            time.sleep(0.1)

    wait_for_a_task(work)


@scenario(HEALTHY)
def thread_feeds_a_task():
    def produce(loop, items):
        while True:
            time.sleep(0.1)
            loop.call_soon_threadsafe(items.put_nowait, object())

    async def consume():
        items = asyncio.Queue()
        thread(produce, asyncio.get_running_loop(), items)
        ready()
        while True:
            await items.get()

    run(consume())


@scenario(HEALTHY)
def takes_results_as_they_come():
    async def work():
        for step in range(10**6):
            await asyncio.sleep(0.1)

    async def collect():
        for result in asyncio.as_completed([work(), work(), when_settled()]):
            await result

    run(collect())


@scenario(cause="socket_wait")
def task_that_feeds_a_thread_waits_on_a_socket():
    lines = queue.Queue()

    async def produce(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        ready()
        lines.put(await reader.readline())  # here

    thread(run, produce(store()))
    lines.get()


@scenario(cause="lock_cycle", says="in a cycle")
def executor_needs_the_lock_that_its_task_holds():
    async def refresh(lock):
        ready()
        async with lock:  # here
            pass

    def look_up(loop, lock):
        asyncio.run_coroutine_threadsafe(refresh(lock), loop).result()

    async def get():
        loop, lock = asyncio.get_running_loop(), asyncio.Lock()
        async with lock:
            await loop.run_in_executor(None, look_up, loop, lock)

    run(get())


def serve(handle, request=b"question\n"):
    async def accept():
        server = await asyncio.start_server(handle, "127.0.0.1", 0)
        client = socket.create_connection(server.sockets[0].getsockname())
        client.sendall(request)
        await asyncio.Event().wait()

    run(accept())


@scenario(cause="lock_cycle", says="1 request unanswered for")
def handler_of_a_stream_server_is_stuck():
    lock = threading.Lock()

    def look_up():
        with lock:
            ready()
            with lock:  # here
                pass

    async def handle(reader, writer):
        await reader.readline()
        await asyncio.get_running_loop().run_in_executor(None, look_up)

    serve(handle)


@scenario("idle")
def client_of_a_stream_server_is_quiet():
    async def handle(reader, writer):
        while await reader.readline():
            writer.write(b"answer\n")
            ready()

    serve(handle)


def echo_server():
    """It has no task at all, and is probed once a second."""

    class Echo(asyncio.Protocol):
        def connection_made(self, transport):
            self.data_received = transport.write

    loop = asyncio.new_event_loop()
    port = loop.run_until_complete(loop.create_server(Echo, "127.0.0.1")).sockets[0].getsockname()[1]
    probe = f"link = socket.create_connection(('127.0.0.1', {port}))\nwhile True: link.send(b'?'); time.sleep(0.3)"
    outside(f"import socket, time\nprint()\n{probe}")
    ready()
    loop.run_forever()  # here


@scenario("idle")
def protocol_server_is_only_probed():
    echo_server()


@scenario("unknown", cause="stopped")
def protocol_server_has_a_stopped_engine():
    engine = multiprocessing.get_context("fork").Process(target=time.sleep, args=(10**6,))
    engine.start()
    os.kill(engine.pid, signal.SIGSTOP)
    echo_server()


@scenario("unknown", cause="child_died")
def protocol_server_has_lost_its_engine():
    if not (engine := os.fork()):
        os._exit(1)
    os.waitid(os.P_PID, engine, os.WEXITED | os.WNOWAIT)
    echo_server()


@scenario("unknown", says="has sent nothing on 1 connection")
def protocol_server_never_answers():
    loop = asyncio.new_event_loop()
    port = loop.run_until_complete(loop.create_server(asyncio.Protocol, "127.0.0.1")).sockets[0].getsockname()[1]
    link = f"link = socket.create_connection(('127.0.0.1', {port}))\nlink.send(b'?')"
    outside(f"import socket, time\n{link}\ntime.sleep(0.5)\nprint()\nlink.recv(1)")
    ready()
    loop.run_forever()


if __name__ == "__main__":
    main(globals())
