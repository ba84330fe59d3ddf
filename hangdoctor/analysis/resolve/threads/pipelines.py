"""Input pipelines, whose links only pass elements on: the wait is for whichever thread holds an element."""

from dataclasses import replace

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.needs import End, Need, Ranking
from hangdoctor.analysis.parties import native
from hangdoctor.analysis.resolve import candidates, failed_parties, native_pools
from hangdoctor.analysis.resolve.candidates import guesses, unclear, unexplained
from hangdoctor.analysis.resolve.registry import resolves


def _no_element_held(thread: ThreadNode) -> End:
    end = unexplained(thread, "why.no_stage_works")
    if not thread.has("polls"):
        return native_pools.lost_at_fork(thread) or end
    # Links that poll wake whether or not they are given anything, so a trickle cannot be told from nothing.
    return failed_parties.died(thread) or replace(end, ranking=Ranking.UNCLEAR)


@resolves("pipeline")
def pipeline(job: Job, thread: ThreadNode) -> Need:
    proc, children = thread.proc, candidates.main_threads_of_children(thread.proc)
    threads = [link for link in (*proc.python_threads, *children) if link is not thread]
    edges = guesses(filter(native.holds_an_element, threads), "firm", "inferred.owes_element")
    edges += native_pools.awaited_by(thread)
    if helper := native.working_thread(proc) or native.busy_stage(threads):
        computes = unclear(fact("end.gpu_beside_computing", who=thread, other=helper))
        return Need(computes, candidates.edges_to_working_threads(edges))
    starting = (child for child in children if "stage" not in child.roles)
    return Need(_no_element_held(thread), edges + guesses(starting, "possible", "inferred.may_be_starting"))
