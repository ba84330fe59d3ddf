"""hangdoctor's processes are kept out of a job by their names, so each has its name before the job can run on."""

import sys

# It takes a millisecond, where Python's start takes ten and the watcher's imports hundreds.
NAMES_OF_CHILDREN = 'for stat in /proc/[0-9]*/stat; do read -r pid name _ parent _ <$stat && echo "$parent $name"; done'


def children_named(listing, parent):
    return {line.split()[1].strip("()") for line in listing.splitlines() if line.split()[0] == str(parent)}


def test_under_run_all_beside_the_job_have_their_names(desk):
    listing = desk.run("run", "--", "sh", "-c", f"echo $PPID; {NAMES_OF_CHILDREN}; true").stdout
    run, _, listing = listing.partition("\n")
    assert children_named(listing, run) - {"hangdoctor-sig"} == {"sh", "hangdoctor-dog"}


def test_a_watchdogs_process_has_its_name_once_it_is_started(desk):
    code = f"import hangdoctor, os\nwith hangdoctor.Watchdog():\n    os.system({NAMES_OF_CHILDREN!r})"
    job = desk.start(sys.executable, "-c", code)
    job.wait(60)
    assert children_named(desk.text(), job.pid) == {"sh", "hangdoctor-dog"}
