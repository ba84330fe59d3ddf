"""Healthy loops that look like a poll or a spin, because their work leaves little trace."""

import hashlib
import os
import random
import sched
import socket
import threading
import time
from pathlib import Path

from scenario import main, ready, scenario, thread

NOT_HUNG = ["progressing", "slow", "unknown"]
done = False


class Hasher:
    def __init__(self):
        self.digest, self.rounds = hashlib.md5(), 0

    def __bool__(self):
        return self.busy

    @property
    def busy(self):
        self.digest.update(b"x")
        return True

    def poll(self):
        return not self.busy


def paced(work):
    ready()
    while not done:
        work()
        time.sleep(0.1)


@scenario(NOT_HUNG)
def works_in_a_property():
    hasher = Hasher()
    ready()
    while hasher.busy:
        time.sleep(0.1)


@scenario(NOT_HUNG)
def works_in_a_special_method():
    hasher = Hasher()
    ready()
    while hasher:
        time.sleep(0.1)


@scenario(NOT_HUNG)
def works_in_a_method_called_poll():
    hasher = Hasher()
    ready()
    while not hasher.poll():
        time.sleep(0.1)


@scenario(NOT_HUNG, torch=True)
def adds_to_a_tensor_in_place():
    import torch

    weights = torch.zeros(3)
    ready()
    while not done:
        weights += 1
        time.sleep(0.1)


@scenario(NOT_HUNG)
def looks_its_counter_up_by_name():
    hasher, name = Hasher(), "rounds"
    paced(lambda: setattr(hasher, name, getattr(hasher, name) + 1))


@scenario(NOT_HUNG)
def only_creates_files():
    paced(lambda: Path(str(len(os.listdir()))).touch())


@scenario(NOT_HUNG)
def only_sends():
    sender, receiver = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
    receiver.bind(("127.0.0.1", 0))
    paced(lambda: sender.sendto(b"x", receiver.getsockname()))


@scenario(NOT_HUNG)
def counts_in_a_file():
    (count := Path("count")).write_text("0")
    paced(lambda: count.write_text(str(int(count.read_text()) + 1)))


@scenario(NOT_HUNG)
def searches_at_random():
    ready()
    while random.random() > 1e-15:
        pass


@scenario(NOT_HUNG)
def rejects_samples():
    ready()
    while True:
        try:
            return 1 / (random.random() < 1e-15)
        except ZeroDivisionError:
            continue


@scenario(NOT_HUNG)
def runs_until_a_deadline():
    end = time.time() + 600
    ready()
    while time.time() < end:
        pass


@scenario(NOT_HUNG)
def runs_in_a_librarys_loop():
    def tick():
        scheduler.enter(0.2, 1, tick)

    scheduler = sched.scheduler()
    tick()
    ready()
    scheduler.run()


@scenario("unknown")
def polls_for_a_thread_that_will_wake():
    finished = []
    thread(lambda: (time.sleep(45), finished.append(1)))
    ready()
    while not finished:
        time.sleep(0.1)


@scenario("unknown")
def timer_will_set_the_event():
    event = threading.Event()
    threading.Timer(45, event.set).start()
    ready()
    event.wait()


@scenario("unknown")
def timer_will_release_the_lock():
    lock = threading.Lock()
    lock.acquire()
    threading.Timer(45, lock.release).start()
    ready()
    lock.acquire()


@scenario("unknown")
def slow_worker_outlives_the_main_code():
    def work():
        count = 0
        ready()
        while count < 99:
            time.sleep(45)
            count += 1

    thread(work, daemon=False)


if __name__ == "__main__":
    main(globals())
