"""Healthy jobs whose work a signal, a callback or a long timeout sets off, and their twins that are hung."""

import asyncio
import multiprocessing
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.managers import BaseManager
from pathlib import Path

from scenario import main, ready, scenario, store, thread

sys.path.insert(0, str(Path(__file__).with_name("site-packages")))
import newswire

fork = multiprocessing.get_context("fork")


def act(item=None):
    Path("done").write_text(repr(item))


def take_all(items):
    ready()
    while True:
        item = items.get()  # here
        act(item)


def queue_of_signals():
    signals = queue.Queue()
    signal.signal(signal.SIGHUP, lambda number, _frame: signals.put(number))
    return signals


@scenario("unknown", cause="queue_starved", says="may be waiting for a signal")
def a_handler_feeds_the_queue():
    take_all(queue_of_signals())


@scenario(cause="queue_starved")
def the_feeder_has_failed_beside_a_handler():
    thread(int, "no number").join()
    take_all(queue_of_signals())


@scenario(cause="queue_starved")
def results_are_missing_beside_a_handler():
    results = queue_of_signals()
    ready()
    for _ in range(3):
        act(results.get())  # here


@scenario(cause="queue_starved")
def the_queue_is_full_beside_a_handler():
    signal.signal(signal.SIGHUP, lambda _number, _frame: None)
    items = queue.Queue(1)
    ready()
    while True:
        items.put(None)  # here


@scenario("unknown", says="may be waiting for a signal")
def a_signal_wakes_the_socket():
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    signal.signal(signal.SIGUSR1, lambda _number, _frame: None)
    signal.set_wakeup_fd(theirs.fileno())
    ready()
    while True:
        act(ours.recv(1))


@scenario("unknown", says="may be waiting for a signal")
def a_task_waits_to_be_stopped():
    async def hold():
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        ready()
        await stop.wait()

    asyncio.run(hold())


@scenario(cause="queue_starved")
def an_event_is_never_set_beside_a_handler_that_saves():
    signal.signal(signal.SIGTERM, lambda _number, _frame: act("a checkpoint"))
    loaded = threading.Event()
    ready()
    loaded.wait()  # here


@scenario("unknown", says="may simply have no work")
def main_is_parked_beside_a_subscriber():
    newswire.attach(store(), act)
    ready()
    threading.Event().wait()


@scenario("unknown", says="may simply have no work")
def a_subscriber_feeds_the_queue():
    messages = queue.Queue()
    newswire.attach(store(), messages.put)
    take_all(messages)


@scenario("unknown", says="may simply have no work")
def main_sleeps_beside_a_subscriber():
    stop = threading.Event()
    newswire.attach(store(), act)
    ready()
    while not stop.is_set():
        time.sleep(0.2)


@scenario("unknown", says="may simply have no work")
def main_joins_the_workers_of_a_subscriber():
    messages = fork.Queue()
    worker = fork.Process(target=take_all, args=(messages,))
    worker.start()
    newswire.attach(store(), messages.put)
    worker.join()


@scenario(cause="socket_wait", no_line="only the package's thread waits on the socket")
def the_exit_waits_for_a_packages_upload():
    newswire.upload(store())
    ready()


@scenario()
def the_event_awaits_a_packages_reply():
    replied = threading.Event()
    newswire.attach(store(), lambda _message: replied.set())
    ready()
    replied.wait()  # here


@scenario("unknown", says="may simply have no work")
def a_task_is_parked_beside_a_subscriber():
    async def subscribe():
        _subscription = await newswire.attach_to_the_loop(store(), act)
        ready()
        await asyncio.Future()  # for ever

    asyncio.run(subscribe())


@scenario("unknown", says="may simply have no work")
def the_loop_runs_only_a_protocol():
    loop = asyncio.new_event_loop()
    loop.run_until_complete(loop.create_connection(asyncio.Protocol, "127.0.0.1", store()))
    ready()
    loop.run_forever()


@scenario("unknown", says="goes on with other work")
def the_queues_timeout_sets_the_pace():
    commands = queue.Queue()
    ready()
    while True:
        try:
            act(commands.get(timeout=900))
        except queue.Empty:
            act("the next round")


@scenario("unknown", says="has a timer that fires in")
def a_callbacks_timer_sets_the_pace():
    async def limited():
        permit = asyncio.Semaphore()
        ready()
        for item in range(9):
            await permit.acquire()
            asyncio.get_running_loop().call_later(900, permit.release)
            act(item)

    asyncio.run(limited())


@scenario(cause="lock_cycle")
def a_task_retakes_its_lock_beside_a_distant_timer():
    async def twice(lock):
        async with lock:
            ready()
            async with lock:  # here
                pass

    async def start():
        asyncio.get_running_loop().call_later(900, act)
        await asyncio.gather(twice(asyncio.Lock()))

    asyncio.run(start())


@scenario("idle")
def datagrams_may_come_to_a_unix_socket():
    inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    inbox.bind("inbox")
    ready()
    while True:
        act(inbox.recv(64))


@scenario("unknown", says="may simply have no work")
def the_kernel_has_no_news_of_its_links():
    kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    kernel.bind((0, 0))
    ready()
    while True:
        act(kernel.recv(4096))


@scenario("unknown")
def a_device_has_nothing_to_read():
    device, _far_end = os.openpty()
    ready()
    while True:
        act(os.read(device, 64))


@scenario("unknown", says="may simply have no work")
def other_hosts_may_fill_the_managers_queue():
    class Broker(BaseManager):
        pass

    Broker.register("Queue", queue.Queue)
    broker = Broker(("127.0.0.1", 0), ctx=fork)
    broker.start()
    take_all(broker.Queue())


@scenario("unknown")
def follows_a_file_by_polling():
    tail = subprocess.Popen(["tail", "-F", "events"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    ready()
    for line in tail.stdout:
        act(line)


def next_checkpoint():
    while not (names := list(Path().glob("*.ckpt"))):
        time.sleep(0.1)  # here
    return names[0]


@scenario("unknown", says="may simply have no work")
def an_evaluator_awaits_the_next_checkpoint():
    ready()
    while True:
        act(next_checkpoint())


@scenario(cause="sleeping")
def its_only_checkpoint_never_comes():
    ready()
    act(next_checkpoint())


if __name__ == "__main__":
    main(globals())
