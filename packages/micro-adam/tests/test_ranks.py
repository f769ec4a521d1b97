"""GaLore, stepping in backward and importing state, on two real ranks."""

import pytest

from support import micro_adam_cases as cases
from support.ranks import run_ranks


@pytest.mark.parametrize(
    "case",
    [
        cases.galore_on_shards_equals_one_process,
        cases.galore_shares_bases_among_replicas_alone,
        cases.galore_under_zero_equals_galore_without,
        cases.stepping_in_backward_equals_ordinary_steps,
        cases.stepping_in_backward_waits_for_whichever_ddp_there_is,
        cases.sharded_adamw_can_be_taken_over,
    ],
)
def test_on_two_ranks(case, tmp_path):
    run_ranks(2, tmp_path, case)
