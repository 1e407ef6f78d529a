import random

from benchmarks.kills import Findings, run_job


def test_a_job_that_is_killed_again_and_again_ends_right_and_repeats_no_finished_row():
    findings = Findings()
    run_job(findings, random.Random(2), kills=3, prompts=20, tokens=30)
    assert (findings.wrong_outputs, findings.asked_again) == (0, 0)
    assert findings.kills and findings.regenerated
