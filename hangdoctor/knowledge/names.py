"""What the name of a variable, thread or library suggests. A name can raise a doubt, but never shows a hang."""

import re

from hangdoctor.knowledge.libraries import AnyOf

STEP = AnyOf(
    lambda library: (re.escape(row.attribute.lstrip("_")) for row in library.attribute if row.counts == "steps"),
    r"(?:^|[._])(?:global_step|steps?|batch_idx|iter|iteration|epoch|batch_index|{})$",
    re.I,
)
GLOBAL_STEP = re.compile(r"(?:^|[._])global_steps?$")
# Numbers that only sound like a step: max_steps, log_every_n_steps, args.logging_first_step, running_engine_step.
_SETTING = re.compile(
    r"(?:^|[._])(?:args|opts?|cfg|conf|config|hparams|params|flags|settings)\."
    r"|(?:^|[._])(?:max|min|num|n|total|every|per|first|last|start|end|initial|resume|best|prev|warmup|decay|log|logging"
    r"|save|accum|accumulation|profile|engine|update|skipped|at|after|before|until|from|stop|target|cache)_\w*$"
    r"|(?:^|[._])(?:eval|val|train|training)_steps$",
    re.I,
)
# PEP 8 writes constants so: READY_AT_STEP, STEPS.
_CONSTANT = re.compile(r"(?:^|\.)(?!GLOBAL_STEP$)[A-Z_][A-Z\d_]*$")
NOT_A_STEP = AnyOf(lambda library: map(re.escape, library.not_steps))
LIBRARY_COUNTER = AnyOf(
    lambda library: (re.escape(row.attribute) for row in library.attribute if row.counts), r"^self\.{}$"
)
COMPILE_BACKLOG = AnyOf(
    lambda library: (re.escape(row.attribute) for row in library.attribute if row.is_compile_backlog), r"self\.{}"
)
# Counters and clocks that move while a loop only waits.
WAITING = re.compile(
    r"attempt|retr(?:y|ie)|(?:^|[._])tries|wait|elapsed|poll|spins|remaining|timeout|delay|backoff|deadline|beat"
    r"|(?:^|[._])(?:now|ticks?|t[01]?|dt|time|start_time|last_\w+|idle\w*|fail\w*|errors|error_count|misses|checks|seconds)$",
    re.I,
)
WAITING_WORDS = re.compile(
    r"retry|waiting|attempt|still |alive|heartbeat|not (?:ready|found|yet)|refused|timed out", re.I
)
STOP_FLAG = re.compile(r"stop|shutdown|quit|exit|closed|closing|cancel|halt|abort|kill", re.I)
SECRET = re.compile(
    r"(?:^|[^a-z])(?:key|token|secret|password|passwd|pwd|passphrase|credentials?|pin|auth)$|apikey|secret|password",
    re.I,
)
HEARTBEAT = re.compile(
    r"heart_?beat|keep_?alive|monitor|watchdog|health|telemetry|metrics|stats|report|ticker|spinner", re.I
)
NUMBERED_WORKER = AnyOf(lambda library: library.processes.numbered_names, r"^{}(?P<number>\d{1,7})$")
THREAD_START = AnyOf(lambda library: library.thread_starts)

# A line of code that calls backward().
BACKWARD = re.compile(r"[^#\"']{0,200}\.backward\(")
# A term of a condition that only asks whether the job is distributed, which all its ranks answer alike.
IS_DISTRIBUTED = re.compile(
    r"(?:\w+\.)*(?:\w*(?:world_size|num_processes)(?:\(\))? (?:[<>]=?|[=!]=) [12]"
    r"|(?:is_initialized|is_available|is_dist_avail_and_initialized|(?:is_)?distributed|(?:use_)?ddp)(?:\(\))?)"
)
# The test of a loop that waits for an asynchronous collective.
POLLS_COLLECTIVE = re.compile(r"\bis_completed\b")


def is_step_counter(name: str) -> bool:
    """Return whether a number is a step counter by its name alone, without having been seen to change."""
    is_a_setting = (_SETTING.search(name) or _CONSTANT.search(name)) and not LIBRARY_COUNTER.match(name)
    return not is_a_setting and bool(STEP.search(name))
