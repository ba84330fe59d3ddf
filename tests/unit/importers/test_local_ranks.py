"""DeepEP numbers ranks within their node or group."""

import pytest

from tests.unit.importers.test_dead_jobs import of, verdict_on

LINES = [
    "DeepEP timeout check failed: rank = {}, thread = 5, value = 1024)\n",
    "Warning: DeepEP timeout for combine receive, rank {}, local_expert_idx 0, src_rank 5\n",
    "Warning: DeepEP timeout for barrier, rank {}, dst_rank 5\n",
]


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("first_rank", [0, 16])
def test_the_writers_prefix_gives_the_rank_in_the_job(tmp_path, line, first_rank):
    verdict = verdict_on(tmp_path, "".join(of(first_rank + own, line.format(own)) for own in (1, 2)))
    assert verdict.culprit.rank == first_rank + 5 and f"(rank {first_rank + 5})" in verdict.summary


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize(
    ("before", "prefix", "rank"),
    [("", "", 5), (of(12, "model is ready"), "", None), ("", "3: ", None)],
    ids=["nothing shows another node", "a larger job", "srun numbers the nodes"],
)
def test_otherwise_the_report_says_that_the_number_is_local(tmp_path, line, before, prefix, rank):
    verdict = verdict_on(tmp_path, before + "".join(prefix + line.format(own) for own in (1, 2)))
    assert verdict.culprit.rank == rank and "rank 5, counted within its node" in verdict.summary
