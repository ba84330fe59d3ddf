"""Children, pools and the pipes between them."""

import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from scenario import compute, main, ready, scenario, store, thread

fork, spawn = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")


def fetch(port):
    if port:
        with socket.create_connection(("127.0.0.1", port)) as server:
            ready()
            server.recv(1)  # here


def crash(number):
    if number == 2:
        ready()
        os.kill(os.getpid(), signal.SIGKILL)


@scenario(cause="pipe_full", waits_in="subprocess")
def waits_before_reading():
    child = subprocess.Popen(["head", "-c", "1000000", "/dev/zero"], stdout=subprocess.PIPE)
    ready()
    child.wait()  # here


@scenario(cause="pipe_full")
def both_sides_write():
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    ready()
    child.stdin.write(bytes(10**6))  # here


@scenario(cause="pipe_full", waits_in="subprocess")
def joins_before_receiving():
    ours, theirs = fork.Pipe()

    def child():
        ready()
        theirs.send(bytes(10**7))  # here

    worker = fork.Process(target=child)
    worker.start()
    worker.join()


@scenario(cause="pipe_full", waits_in="io")
def nobody_reads_its_output():
    kept, written = os.pipe()
    os.dup2(written, 1)
    ready()
    print("x" * 10**6)  # here


@scenario(cause="queue_starved", waits_in="subprocess")
def child_input_left_open():
    child = subprocess.Popen(["sort"], stdin=subprocess.PIPE)
    ready()
    child.wait()  # here


@scenario(cause="sleeping", waits_in="subprocess", shell=True)
def daemon_keeps_the_pipe():
    ready()
    subprocess.run(["sh", "-c", "sleep 100000 & echo started"], capture_output=True)  # here


@scenario(cause="child_died", waits_in="subprocess", says="SIGKILL")
def result_of_a_killed_child():
    results = fork.Queue()
    worker = fork.Process(target=crash, args=(2,))
    worker.start()
    results.get()  # here


@scenario(cause="child_died", says="ZeroDivisionError")
def result_of_a_failed_child():
    ours, theirs = fork.Pipe()
    worker = fork.Process(target=lambda: theirs.send(1 / 0))
    worker.start()
    worker.join()
    ready()
    ours.recv()  # here


@scenario(cause="child_died", waits_in="subprocess")
def pool_worker_killed():
    with fork.Pool(2) as pool:
        list(pool.imap_unordered(crash, range(6)))  # here


@scenario(cause="child_died", ready=2)
def barrier_with_a_dead_party():
    barrier = fork.Barrier(2)

    def work(number):
        crash(number)
        ready()
        barrier.wait()  # here

    workers = [fork.Process(target=work, args=(number,)) for number in (1, 2)]
    for each in workers:
        each.start()
    for each in workers:
        each.join()


@scenario(cause="child_died", says="a sibling that exited with status 1", ready=3)
def barrier_with_a_failed_party_that_is_not_yet_joined():
    def train(index):
        ready()
        assert index < 2
        barrier.wait()  # here

    barrier = fork.Barrier(3)
    workers = [fork.Process(target=train, args=(index,)) for index in range(3)]
    for worker in workers:
        worker.start()
    workers[0].join()


@scenario(cause="socket_wait", waits_in="subprocess")
def pool_worker_on_a_socket():
    with spawn.Pool(2) as pool:
        pool.map(fetch, [0, store(), 0], chunksize=1)


@scenario(cause="socket_wait")
def executor_worker_on_a_socket():
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver")) as pool:
        list(pool.map(fetch, [0, store(), 0]))


@scenario(cause="queue_starved", waits_in="subprocess")
def workers_get_no_end_marker():
    tasks = fork.Queue()

    def work():
        ready()
        while tasks.get() is not None:  # here
            pass

    worker = fork.Process(target=work)
    worker.start()
    worker.join()


def readers_of(tasks):
    def work():
        ready()
        while tasks.get() is not None:  # here
            pass

    workers = [fork.Process(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    return workers


@scenario(cause="queue_starved", waits_in="subprocess", ready=4)
def several_workers_get_no_end_marker():
    for worker in readers_of(fork.Queue()):
        worker.join()


@scenario(cause="exit_blocked", ready=4)
def exit_waits_for_several_readers():
    readers_of(fork.Queue())


@scenario(cause="queue_starved", ready=4)
def no_reader_says_that_its_task_is_done():
    tasks = fork.JoinableQueue()
    readers_of(tasks)
    tasks.put("task")
    tasks.join()  # here


@scenario(cause="queue_starved")
def both_sides_receive():
    ours, theirs = fork.Pipe()
    fork.Process(target=theirs.recv).start()
    ready()
    ours.recv()  # here


@scenario(cause="exit_blocked", waits_in="subprocess")
def exit_waits_for_a_child():
    def child():
        ready()
        fork.Event().wait()  # here

    fork.Process(target=child).start()


@scenario(cause="stopped", waits_in="subprocess")
def child_stopped():
    child = subprocess.Popen(["sleep", "5"])
    child.send_signal(signal.SIGSTOP)
    ready()
    while child.poll() is None:
        time.sleep(0.1)  # here


@scenario(cause="zombie")
def main_thread_exits_alone():
    thread(time.sleep, 10**6)
    ready()
    ctypes.CDLL(None).pthread_exit(0)  # here


@scenario("progressing")
def parent_of_a_busy_pool():
    with fork.Pool(2) as pool:
        ready()
        pool.map(compute, [1e6] * 2)


@scenario("unknown")
def polls_a_compiler():
    child = subprocess.Popen(["sh", "-c", "while :; do :; done"])
    ready()
    while child.poll() is None:
        time.sleep(0.5)


@scenario("progressing")
def polls_a_busy_child():
    child = subprocess.Popen([sys.executable, "-c", "for step in range(10**12): pass"])
    ready()
    while child.poll() is None:
        time.sleep(0.5)


@scenario("progressing", shell=True)
def parent_of_a_busy_program():
    ready()
    subprocess.run("gzip < /dev/urandom > /dev/null", shell=True)


@scenario(("progressing", "slow"))
def runs_one_program_after_another():
    ready()
    while True:
        subprocess.run(["sleep", "0.1"])


@scenario("idle")
def parent_of_a_server():
    def serve():
        server = socket.create_server(("127.0.0.1", 0))
        ready()
        server.accept()

    worker = fork.Process(target=serve)
    worker.start()
    worker.join()


if __name__ == "__main__":
    main(globals())
