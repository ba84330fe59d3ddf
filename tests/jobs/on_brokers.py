"""Consumers of a redis server, which must be on PATH: redis-py's own, RQ's and Celery's."""

import asyncio
import queue
import signal
import socket
import subprocess
import time

from scenario import free_port, main, ready, scenario, store, thread


def broker():
    import redis

    port = free_port()
    subprocess.run(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--daemonize", "yes"], check=True)
    while True:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            return redis.Redis("127.0.0.1", port, socket_timeout=None), f"redis://127.0.0.1:{port}"
        except ConnectionRefusedError:
            time.sleep(0.05)


@scenario("unknown", cause="socket_wait", says="no work for it")
def subscriber_has_no_news():
    channel = broker()[0].pubsub(ignore_subscribe_messages=True)
    channel.subscribe("models")
    ready()
    for message in channel.listen():  # here
        print(message)


@scenario("unknown", cause="socket_wait", says="no work for it")
def subscribed_task_has_no_news():
    from redis.asyncio import from_url

    async def listen(url):
        channel = from_url(url, socket_timeout=None).pubsub(ignore_subscribe_messages=True)
        await channel.subscribe("models")
        ready()
        async for message in channel.listen():  # here
            print(message)

    asyncio.run(listen(broker()[1]))


@scenario("unknown")
def main_parks_beside_a_consumer():
    def consume(client):
        ready()
        while True:
            print(client.blpop("jobs"))

    thread(consume, broker()[0])
    signal.pause()


# redis-py is no known package, and has a dozen frames between this loop and its socket.
@scenario(cause="socket_wait", says="step 2")
def learner_gets_no_rollout():
    client, _ = broker()
    client.rpush("rollouts", 1, 2)
    for step in range(100):
        if step == 2:
            ready()
        client.blpop("rollouts")  # here


@scenario("idle")
def rq_worker_has_no_job():
    from rq import Worker

    worker = Worker(["default"], connection=broker()[0])
    ready()
    worker.work()


def celery_worker(task=None):
    from celery import Celery
    from celery.signals import worker_ready

    app = Celery(broker=broker()[1])
    first = app.task(task, name="first").delay if task else ready
    worker_ready.connect(lambda **_: first(), weak=False)
    app.worker_main(["worker", "--concurrency=2", "--without-mingle", "--hostname=worker"])


@scenario("idle", spins=True)
def celery_worker_has_no_task():
    celery_worker()


@scenario(cause="socket_wait", spins=True)
def celery_task_gets_no_answer():
    port = store()

    def fetch():
        link = socket.create_connection(("127.0.0.1", port))
        ready()
        link.recv(1)  # here

    celery_worker(fetch)


@scenario("unknown", cause="queue_starved")
def celery_task_starves():
    def load():
        ready()
        queue.Queue().get()  # here

    celery_worker(load)


@scenario(("progressing", "slow"))
def celery_task_trains():
    def train():
        ready()
        for step in range(10**6):
            time.sleep(0.1)

    celery_worker(train)


if __name__ == "__main__":
    main(globals())
