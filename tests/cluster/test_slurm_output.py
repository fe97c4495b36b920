"""What Slurm prints in releases and at sites that the test cluster cannot stand for."""

import random

import pytest

from oellm.cluster.monitoring.continuation import ThisJob
from oellm.cluster.sites.profile import load_profile
from oellm.cluster.slurm.accounting import parse_spending
from oellm.cluster.slurm.capacity import parse_nodes
from oellm.cluster.slurm.commands import parse_queue
from oellm.cluster.slurm.durations import for_slurm, parse_duration
from oellm.run.gpu_use import parse_gpus
from oellm.run.layout import first_host, last_host


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90", 5400), ("1:30", 90), ("1:02:03", 3723), ("2-3", 183600), ("2-3:04", 183840), ("1-00:00:01", 86401)],
        *[("UNLIMITED", None), ("INVALID", None), ("1:2:3:4", None), ("", None), ("-1", None), ("٣", None)],
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds
    assert seconds is None or parse_duration(for_slurm(seconds)) == seconds


def test_waiting_is_explained():
    output = "Welcome!\n7|PENDING|2|1:00:00|N/A|ReqNodeNotAvail, UnavailableNodes:n[1-2]\n"
    output += "8|PENDING|2|UNLIMITED|2027-01-01T00:00:00|DependencyNeverSatisfied\n9|PENDING|1|1:00|N/A|Novel"
    first, second, third = parse_queue(output)
    assert "maintenance" in first.why_waiting
    assert "cancel it" in second.why_waiting
    assert (second.start, second.seconds_left, third.why_waiting) == ("2027-01-01T00:00:00", None, "Novel")


def test_typed_gpus_drained_nodes_and_gpus_that_slurm_does_not_know():
    output = """
    a1 booster* mixed 12/36/0/48 512000 128000 gpu:a100:4(S:0,2),mem512:no_consume:1 gpu:a100:1(IDX:0,2),mem512:0
    a2 booster* drained 0/0/48/48 512000 0 gpu:4 gpu:(null):0(IDX:N/A)
    a3 booster* idle* 0/48/0/48 512000 0 gpu:4 gpu:0
    c1 gpu-a100 idle 0/128/0/128 1 0 (null) (null)
    c2 gpu-a100 allocated 128/0/0/128 1 0 (null) (null)
    """
    nodes = parse_nodes(output, load_profile("lonestar6"))
    assert [(node.gpus, node.free_gpus) for node in nodes] == [(4, 3), (4, 0), (4, 0), (3, 3), (3, 0)]
    assert nodes[0].free_memory_gib == 375


def test_gpu_hours_count_typed_and_unrecorded_gpus_once():
    output = (
        "a|x|3600|1|8|cpu=8,gres/gpu:h100=4,gres/gpu=4\na|x|3600|1|8|gres/gpu:h100=2\nb|gpu-a100|1800|2|256|cpu=256"
    )
    spent = parse_spending(output, load_profile("lonestar6"))
    assert (spent["a"]["gpu_hours"], spent["b"]["gpu_hours"], spent["b"]["cpu_hours"]) == (6, 3, 128)


@pytest.mark.parametrize(
    ("view", "is_cancelled"),
    [
        ("JobState=COMPLETING Reason=None Restarts=0 PreemptTime=None", True),
        ("JobState=RUNNING Reason=None Restarts=0", False),
        ("JobState=COMPLETING Reason=TimeLimit Restarts=0", False),
        ("JobState=COMPLETING Reason=NodeDown Restarts=0", False),
        ("JobState=COMPLETING Reason=None Restarts=1", False),
        ("JobState=COMPLETING Reason=None Restarts=0 PreemptTime=2026-12-25T08:54:27", False),
        ("", False),
    ],
)
def test_only_a_person_cancels(view, is_cancelled):
    assert ThisJob("1", 0, f"JobId=1 JobName=x JobState=CANCELLED\n   {view}").is_cancelled == is_cancelled


def test_only_the_jobs_own_gpus_count():
    output = "0, GPU-a, 10, 1024, 81920\n1, GPU-b, 90, 2048, 81920\n2, GPU-c, [N/A], 0, 0\n"
    assert [gpu["utilisation"] for gpu in parse_gpus(output, "GPU-b")] == [90]
    assert [gpu["utilisation"] for gpu in parse_gpus(output, None)] == [10, 90]


def test_the_first_and_last_host_of_a_node_list():
    assert first_host("jwb[0021-0024,0030],jwb0100") == "jwb0021"
    assert first_host("jpbo-[003,010]-[05-08]") == "jpbo-003-05"
    assert last_host("jwb0001,jwb[0021-0024,0030]") == "jwb0030"
    assert last_host("jpbo-[003,010]-[05-08]") == "jpbo-010-08"


def test_no_output_breaks_a_parser():
    generator, profile = random.Random(0), load_profile("lonestar6")
    pieces = ["|", " ", "\n", "/", ":", "-", "(", ")", ",", "7", "9" * 5000, "²", "gpu:", "gres/gpu=", "idle", "\0"]
    lines = ["7|PENDING|2|1:00|N/A|None", "a b idle 0/1/0/1 1 0 gpu:1 gpu:0", "a|x|1|1|8|gres/gpu=4", "0, G, 1, 2, 3"]
    parsed = 0
    for _ in range(3000):
        text = generator.choice(lines)
        for _ in range(generator.randint(0, 3)):
            place = generator.randrange(len(text))
            text = text[:place] + generator.choice(pieces) + text[place + generator.randint(0, 2) :]
        results = [parse_queue(text), parse_nodes(text, profile), parse_spending(text, profile), parse_gpus(text, None)]
        parsed += any(results) or parse_duration(text) is not None
    assert 1000 < parsed < 3000


@pytest.mark.parametrize("state", ["PENDING", "RESV_DEL_HOLD", "REQUEUE_HOLD", "SPECIAL_EXIT", "REQUEUED", "NOVEL"])
def test_a_job_without_nodes_waits_whatever_flag_it_shows(state):
    held, running, ending = parse_queue("".join(f"7|{s}|1|1:00|N/A|None\n" for s in (state, "RUNNING", "COMPLETING")))
    assert [job.is_waiting for job in (held, running, ending)] == [True, False, False]
