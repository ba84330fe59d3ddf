"""Faults of the analysis that the properties show. Mending one fails its test, until it is taken out here.

None of them makes a job hung: that is checked for these cases too.
"""

# The property, the reason, and the captures that show it.
KNOWN = [
    ("ranks renumbered", "of two ranks that wait alike, the lower is blamed", ["gpus.long_transfer_over_nvlink"]),
    (
        "idle Python thread",
        "a fork is blamed only while the child has one thread",
        ["loops.forked_during_a_buffered_write"],
    ),
    (
        "idle native thread",
        "a fork is blamed only while the child has one thread",
        ["loops.forked_during_a_buffered_write"],
    ),
    ("stack under other names", "one torn reading turns gil_held into busy_loop", ["locks.regex_keeps_the_gil"]),
    ("stack cut short", "one torn reading turns gil_held into busy_loop", ["locks.regex_keeps_the_gil"]),
    ("no frame states", "a counter that was doubted is taken for work", ["parties.works_while_a_quiet_helper_lives"]),
    (
        "no source",
        "a counter that was doubted is taken for work",
        [
            "disguised.looks_its_counter_up_by_name",
            "disguised.rejects_samples",
            "parties.works_while_a_quiet_helper_lives",
            "quiet.package_works_beside_a_paused_child_that_shares_its_queue",
            "threads.exit_waits_for_a_counting_loop",
        ],
    ),
    ("no Python stacks", "only its frames show that a wait is by design", ["on_brokers.celery_task_starves"]),
    (
        "a process unread",
        "a wait for an actor that was not read is taken to be for any task",
        ["on_ray.reads_a_queue_whose_producer_works"],
    ),
]
