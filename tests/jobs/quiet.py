"""Healthy jobs that are quiet beside a silent connection or a paused child, and their twins that are hung."""

import ctypes
import multiprocessing
import os
import queue
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scenario import main, outside, ready, scenario, store, thread

fork = multiprocessing.get_context("fork")


def serve():
    socketserver.ThreadingTCPServer(("127.0.0.1", 0), socketserver.StreamRequestHandler).serve_forever()


def pause():
    ready()
    os.kill(os.getpid(), signal.SIGSTOP)  # here


def connected_child():
    ours, theirs = fork.Pipe()
    child = fork.Process(target=pause)
    child.start()
    theirs.close()
    return child, ours


def response(header):
    """Return the response of a server that sends this header and one line, and then nothing more."""
    reply = f"HTTP/1.1 200 OK\r\n{header}\r\n\r\nfirst\n".encode()
    _, port = outside(f"""
import signal, socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
link, _ = server.accept()
link.recv(4096)
link.sendall({reply})
signal.pause()
""")
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/")


def follow(lines):
    for _line in lines:  # here
        ready()


@scenario("unknown", cause="stopped")
def idle_server_joins_a_paused_child():
    thread(serve)
    child, _link = connected_child()
    child.join()


@scenario(cause="stopped", spins=True)
def idle_server_has_sent_its_stopped_child_a_task():
    _child, link = connected_child()
    link.send("task")
    serve()


@scenario("idle", ready=3)
def idle_servers_workers_share_a_queue():
    def work():
        ready()
        while True:
            print(requests.get())

    requests = fork.SimpleQueue()
    for _ in range(3):
        fork.Process(target=work).start()
    serve()


@scenario("idle")
def idle_server_keeps_a_pool_of_processes():
    with ProcessPoolExecutor(2, fork) as pool:
        list(pool.map(abs, range(4)))
        ready()
        serve()


@scenario("unknown", cause="prompt")
def idle_server_has_a_console():
    def console():
        ready()
        while True:
            print(input())  # here

    thread(console)
    serve()


@scenario("unknown", cause="pipe_full")
def idle_servers_prefetcher_is_ahead():
    def prefetch():
        ready()
        while True:
            batches.put(bytes(10**6))  # here

    batches = fork.Queue(2)
    fork.Process(target=prefetch).start()
    serve()


def watch_folder(files):
    ready()
    while True:
        for name in os.listdir():
            if name.endswith(".job"):
                files.put(name)
        time.sleep(0.1)


def consumers_of(items):
    def consume():
        ready()
        while True:
            print(items.get())  # here

    consumers = [fork.Process(target=consume) for _ in range(3)]
    for consumer in consumers:
        consumer.start()
    return consumers


@scenario("unknown", cause="queue_starved")
def main_is_parked_beside_the_watcher_of_a_folder():
    thread(watch_folder, queue.Queue())
    threading.Event().wait()  # here


@scenario("unknown", ready=4)
def consumers_await_the_watcher_of_a_folder():
    files = fork.Queue()
    consumers = consumers_of(files)
    thread(watch_folder, files)
    consumers[0].join()


@scenario("unknown", cause="socket_wait", ready=4)
def consumers_await_the_reader_of_a_quiet_connection():
    def read():
        link = socket.create_connection(("127.0.0.1", port))
        ready()
        while True:
            message = link.recv(64)  # here
            messages.put(message)

    messages, port = fork.Queue(), store()
    consumers = consumers_of(messages)
    fork.Process(target=read).start()
    consumers[-1].join()


@scenario("unknown", cause="socket_wait")
def event_stream_has_no_news():
    follow(response("Content-Type: text/event-stream"))


@scenario(cause="socket_wait")
def download_of_lines_stalls():
    follow(response("Content-Length: 999"))


@scenario("unknown", cause="storage_stall")
def daemon_awaits_the_next_writer_of_its_pipe():
    os.mkfifo("commands")
    ready()
    while True:
        with Path("commands").open() as commands:  # here
            print(*commands)


@scenario("unknown", cause="storage_stall")
def daemon_keeps_its_pipe_open():
    os.mkfifo("commands")
    commands = os.open("commands", os.O_RDWR)
    ready()
    while True:
        command = os.read(commands, 64)  # here
        print(command)


@scenario("unknown")
def follows_a_file_that_does_not_grow():
    Path("events").touch()
    tail = subprocess.Popen(["tail", "--follow", "events"], stdout=subprocess.PIPE)
    ready()
    for line in tail.stdout:
        print(line)


@scenario("unknown")
def ticks_by_a_timers_descriptor():
    libc = ctypes.CDLL(None)
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
    libc.timerfd_settime(timer, 0, struct.pack("4q", 600, 0, 600, 0), None)
    ready()
    while True:
        os.read(timer, 8)


@scenario(cause="storage_stall")
def the_pipe_of_its_only_input_is_never_opened():
    os.mkfifo("rows")
    ready()
    for row in Path("rows").open():  # here
        print(row)


@scenario("unknown", cause="stopped")
def package_works_beside_a_paused_child():
    sys.path.insert(0, str(Path(__file__).with_name("site-packages")))
    import timetable

    fork.Process(target=pause).start()
    timetable.Actor().run()


@scenario("unknown", cause="stopped")
def package_works_beside_a_paused_child_that_shares_its_queue():
    sys.path.insert(0, str(Path(__file__).with_name("site-packages")))
    import timetable

    actor = timetable.Actor()
    actor.inbox = fork.Queue()
    fork.Process(target=pause).start()
    actor.run()


if __name__ == "__main__":
    main(globals())
