"""Faults of the analysis that the properties show. Mending one fails its test, until it is taken out here."""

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
            "loops.polls_beside_an_animation",
            "parties.works_while_a_quiet_helper_lives",
            "threads.exit_waits_for_a_counting_loop",
        ],
    ),
    (
        "no Python stacks",
        "a counter that was doubted is taken for work",
        [
            "disguised.looks_its_counter_up_by_name",
            "on_services.every_attempt_fails",
            "parties.works_while_a_quiet_helper_lives",
        ],
    ),
    (
        "no locks",
        "a holder that was not read is taken to be gone",
        ["locks.holder_computes", "locks.own_lock_again", "locks.two_process_locks"],
    ),
    (
        "no locks",
        "a cycle guessed from the source outranks work that was seen",
        ["locks.moving_contention", "parties.lock_is_handed_to_a_process"],
    ),
    (
        "no Python stacks",
        "a bystander that was not read is taken to do no work",
        ["parties.stalls_beside_a_thread_that_writes_a_file"],
    ),
    (
        "no system calls",
        "a wait whose timeout was not read is taken to have none",
        [
            "disguised.timer_will_release_the_lock",
            "disguised.timer_will_set_the_event",
            "on_services.main_parks_beside_a_scheduler",
        ],
    ),
    (
        "under gVisor",
        "a wait whose timeout was not read is taken to have none",
        ["on_services.main_parks_beside_a_scheduler"],
    ),
    (
        "no Python stacks",
        "only its frames show that a wait is by design",
        [
            "consumers.filter_has_no_input",
            "on_brokers.celery_task_starves",
            "on_brokers.rq_worker_has_no_job",
            "on_brokers.subscriber_has_no_news",
            "on_services.scheduler_sleeps_until_its_next_job",
        ],
    ),
    ("no source", "only its line shows that a wait is by design", ["consumers.filter_has_no_input"]),
    (
        "no system calls",
        "only the descriptor shows that a wait is by design, or is fed",
        [
            "consumers.server_has_answered_its_only_client",
            "on_services.main_parks_beside_a_watch_on_a_folder",
        ],
    ),
    (
        "under gVisor",
        "only the descriptor shows that a wait is by design",
        ["on_services.main_parks_beside_a_watch_on_a_folder"],
    ),
    (
        "a process unread",
        "a server whose worker was not read is taken to owe nothing",
        ["on_brokers.celery_task_starves", "on_services.gunicorn_worker_starves_beside_an_idle_one"],
    ),
    (
        "no driver",
        "a GPU that was not read is taken to do no work",
        ["gpus.long_kernel_at_full_power", "gpus.long_transfer_over_nvlink"],
    ),
    (
        "no driver",
        "only the GPU's context made a long sleep idle",
        ["gpus.bare_context", "standin-gpu-bare-context.zip"],
    ),
    ("no values", "workers that are caught between tasks are taken for idle", ["on_joblib.tasks_too_short_to_be_seen"]),
    (
        "a process unread",
        "a wait for an actor that was not read is taken to be for any task",
        ["on_ray.reads_a_queue_whose_producer_works"],
    ),
    (
        "a process unread",
        "a wait for a process that was not read is hung",
        ["parties.shell_runs_one_step_after_another"],
    ),
]
