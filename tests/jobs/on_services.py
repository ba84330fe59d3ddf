"""Libraries that retry, schedule, watch, serve or log on a job's behalf."""

import itertools
import queue
import sched
import socket
import time

from scenario import main, outside, ready, scenario, store


@scenario("unknown", cause="sleeping")
def every_attempt_fails():
    from tenacity import retry, wait_fixed

    @retry(wait=wait_fixed(0.2))
    def register(name):
        raise ConnectionRefusedError

    ready()
    register("model")  # here


@scenario(("progressing", "slow"))
def every_second_attempt_succeeds():
    from tenacity import retry, wait_fixed

    attempts = itertools.count()

    @retry(wait=wait_fixed(0.2))
    def ask(prompt):
        if next(attempts) % 2:
            raise ConnectionRefusedError

    ready()
    list(map(ask, range(10**6)))


def park():
    ready()
    while True:
        time.sleep(0.3)  # here


@scenario("unknown", cause="sleeping", says="APScheduler is in a deliberate pause")
def main_parks_beside_a_scheduler():
    from apscheduler.schedulers.background import BackgroundScheduler

    scheduler = BackgroundScheduler(timezone="UTC")
    scheduler.add_job(print, "interval", minutes=10)
    scheduler.start()
    park()


@scenario("unknown", cause="sleeping", says="may be doing the job's work")
def main_parks_beside_a_watch_on_a_folder():
    from watchdog.events import FileSystemEventHandler
    from watchdog.observers import Observer

    observer = Observer()
    observer.schedule(FileSystemEventHandler(), ".")
    observer.start()
    park()


@scenario("unknown", cause="sleeping")
def scheduler_sleeps_until_its_next_job():
    scheduler = sched.scheduler()
    scheduler.enter(600, 1, print)
    ready()
    scheduler.run()  # here


def serve(app, asks):
    from gunicorn.app.base import BaseApplication

    listener = socket.create_server(("127.0.0.1", 0))
    request = b"GET / HTTP/1.0\r\n\r\n"
    connects = f"link = socket.create_connection({listener.getsockname()}); link.send({request})"
    outside(f"import socket, time\n{connects if asks else ''}\nprint()\ntime.sleep(1e6)")

    class Server(BaseApplication):
        def load_config(self):
            self.cfg.set("bind", f"fd://{listener.detach()}")
            self.cfg.set("workers", 2)

        def load(self):
            ready()
            return app

    Server().run()


@scenario("idle", ready=2, spins=True)
def gunicorn_has_no_request():
    serve(print, asks=False)


@scenario("unknown", cause="queue_starved", ready=3)
def gunicorn_worker_starves_beside_an_idle_one():
    def app(environment, start):
        ready()
        queue.Queue().get()  # here

    serve(app, asks=True)


def log_to(sink):
    from loguru import logger

    logger.remove()
    logger.add(sink, enqueue=True)
    ready()
    for step in range(10**6):
        logger.info("x" * 5000)


@scenario(cause="socket_wait", says="pipe's read end")
def log_collector_does_not_answer():
    link = socket.create_connection(("127.0.0.1", store()))

    def sink(message):
        link.recv(1)  # here

    log_to(sink)


@scenario(("progressing", "slow"))
def log_collector_is_slow():
    log_to(lambda message: time.sleep(0.05))


if __name__ == "__main__":
    main(globals())
