"""The whole way of a new architecture with a published optimizer: a kill, other ranks, the export and lm-eval."""

import json
import os
import signal

import pytest

from tests.evaluation.support import here_json, write_lines
from tests.evaluation.test_benchmarks import HARNESS
from tests.support.commands import reference
from tests.support.jobs import losses
from tests.support.ranks import RankError, train
from tests.training.cases import allocations

HYBRID_WITH_SOAP = {
    "model.n_layers": 4,
    "model.layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "model.attn_mask_type": "block_causal",
    "optimizer.name": "pytorch_optimizer.SOAP",
    "optimizer.options.precondition_frequency": 2,
    # The eigenvectors of a larger side have low rank at this size, and magnify the rounding of sums over ranks.
    "optimizer.options.max_precondition_dim": 32,
    "training.steps": 8,
    "checkpoint.interval": 4,
    "checkpoint.async_mode": "disabled",
}


def die_in_step_six():
    from oellm.training.step import Step

    run = Step.run

    def run_or_die(self, step, *arguments):
        if step == 6:
            os.kill(os.getpid(), signal.SIGKILL)
        return run(self, step, *arguments)

    Step.run = run_or_die


def test_a_killed_hybrid_resumes_on_other_ranks_and_lm_eval_gives_its_export_our_score(tiny_job, tmp_path, public_data):
    unbroken = losses(train(tiny_job(HYBRID_WITH_SOAP, "unbroken"), ranks=2))
    job = tiny_job(HYBRID_WITH_SOAP)
    with pytest.raises(RankError):
        train(job, ranks=2, prepare=die_in_step_six)
    run = train(job, ranks=3)
    assert [(each["cursor"]["step"], each["hardware"]["ranks"]) for each in allocations(run)] == [(0, 2), (4, 3)]
    assert losses(run) == pytest.approx(unbroken, abs=1e-4) and unbroken[-1] < unbroken[0] - 0.2

    assert here_json("export", run, "--output", tmp_path / "model")["own_code"]
    passages = [json.loads(line) for line in (public_data / "lambada_test.jsonl").read_text().splitlines()[:20]]
    file = write_lines(tmp_path / "lambada.jsonl", passages)
    ours = here_json("benchmarks", "run", run, "--lambada", file, "--seq-len=512")["lambada"]
    (tmp_path / "rows.json").write_text(json.dumps({"lambada": passages}))
    harness = HARNESS.replace("HFLM(folder,", "HFLM(folder, trust_remote_code=True,")
    harness = f"import os; os.environ['HF_MODULES_CACHE'] = {str(tmp_path / 'modules')!r}\n{harness}"
    (theirs,) = reference(harness, tmp_path / "rows.json", 512, tmp_path / "model").values()
    assert ours["perplexity"] == pytest.approx(theirs["scores"]["lambada"]["perplexity,none"], rel=1e-4)
    assert ours["accuracy"] == theirs["scores"]["lambada"]["acc,none"]
