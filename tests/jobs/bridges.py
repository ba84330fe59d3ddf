"""Waits that pass through something else: a wrapper class, a finalizer, a thread's start or another thread's loop."""

import asyncio
import gc
import os
import socket
import threading
import time

from scenario import compute, main, ready, scenario, store, thread


class Guard:
    def __init__(self):
        self._lock = threading.Lock()

    def __enter__(self):
        self._lock.acquire()  # here

    def __exit__(self, *_):
        self._lock.release()


class Connection:
    def __init__(self, guard):
        self.guard, self.itself = guard, self

    def __del__(self):
        with self.guard:
            pass


@scenario(cause="lock_cycle", proven=True, says="in a finalizer")
def finalizer_takes_a_wrapped_lock():
    gc.disable()
    guard = Guard()
    Connection(guard)
    with guard:
        ready()
        gc.collect()


@scenario("progressing")
def holder_of_a_wrapped_lock_computes():
    guard, taken = Guard(), threading.Event()

    def work():
        with guard:
            taken.set()
            for step in range(10**6):
                compute(0.01)

    thread(work)
    taken.wait()
    ready()
    with guard:
        pass


@scenario(cause="socket_wait", says="a thread to start")
def new_thread_blocks_before_it_starts():
    class Reporting(threading.Thread):
        def _set_native_id(self):
            link = socket.create_connection(("127.0.0.1", port))
            ready()
            link.recv(1)  # here

    port = store()
    Reporting(daemon=True).start()


@scenario(cause="queue_starved", says="there is no such thread")
def new_thread_dies_before_it_starts():
    class Starved(threading.Thread):
        def _set_native_id(self):
            ready()
            raise MemoryError

    Starved().start()  # here


@scenario(cause="socket_wait", says="waits for its event loop")
def callback_blocks_the_loop_that_was_given_work():
    def ask():
        link = socket.create_connection(("127.0.0.1", port))
        asking.set()
        link.recv(1)  # here

    port, loop, asking = store(), asyncio.new_event_loop(), threading.Event()
    loop.call_soon(ask)
    thread(loop.run_forever)
    asking.wait()
    ready()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()


@scenario(cause="queue_starved", says="an event loop that no thread runs")
def loop_was_stopped():
    loop = asyncio.new_event_loop()
    loop.call_soon(loop.stop)
    thread(loop.run_forever).join()
    ready()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()  # here


class Client:
    def __init__(self):
        self.loop, self.itself = asyncio.new_event_loop(), self
        thread(self.loop.run_forever)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self.loop).result()

    def __del__(self):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self.loop).result()  # here


@scenario(cause="exit_blocked", says="no thread runs any more")
def last_finalizer_waits_for_a_daemons_loop():
    gc.set_threshold(10**9)
    Client()
    ready()


@scenario(cause="lock_cycle")
def task_holds_a_lock_across_an_await():
    lock = threading.Lock()

    async def refresh():
        with lock:
            await asyncio.sleep(0.01)

    async def read():
        ready()
        with lock:  # here
            pass

    async def both():
        await asyncio.gather(refresh(), read())

    asyncio.run(both())


@scenario(cause="lock_cycle", says="held by a generator")
def generator_keeps_the_lock():
    def scan():
        with lock:
            yield from range(3)

    lock = threading.Lock()
    for _ in scan():
        ready()
        with lock:  # here
            pass


@scenario(cause="lock_abandoned")
def new_thread_gets_the_identifier_of_an_rlocks_owner():
    def beat():
        while True:
            time.sleep(0.2)

    lock = threading.RLock()
    owner = thread(lock.acquire)
    while os.path.exists(f"/proc/self/task/{owner.native_id}"):
        time.sleep(0.01)
    thread(beat)
    ready()
    with lock:  # here
        pass


@scenario(cause="lock_cycle")
def semaphore_is_taken_again():
    def fetch(depth):
        with slots:  # here
            if depth == 1:
                ready()
            fetch(depth + 1)

    slots = threading.Semaphore(2)
    fetch(0)


if __name__ == "__main__":
    main(globals())
