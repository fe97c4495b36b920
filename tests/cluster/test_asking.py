"""What a job asks for, as a dry run shows it. tests/system/test_sizing.py asks a real Slurm."""

import json
import random
from dataclasses import replace

import pytest

from oellm.cluster.allocation.resources import Request, resolve_resources
from oellm.cluster.allocation.sizing import size_jobs
from oellm.cluster.sites.profile import load_profile
from oellm.cluster.slurm.durations import parse_duration
from tests.cluster.in_process import in_process
from tests.cluster.test_submit import header

HOUR = 3600
LONG = ["--model.dim=1024", "--model.n_layers=24", "--model.hidden_dim=4096", "--training.max_epochs=1e9"]


@pytest.fixture
def job(tiny_job):
    return tiny_job({"training.global_batch_size": None})


@pytest.fixture
def asked(job):
    def call(site, *options):
        result = in_process("submit", job, f"--cluster={site}", "--dry-run", "--json", *options)
        record = json.loads(result.stdout)
        assert parse_duration(header(record["script"])["--time"]) == record["time_limits"][0] == record["seconds"]
        return {**record, "said": result.stderr}

    return call


@pytest.mark.parametrize(
    ("site", "options", "minutes"),
    [
        ("juwels", [], [20, 80, 320]),
        ("juwels", ["-p", "develbooster"], [20, 80, 120]),
        ("juwels", ["--training.device=cpu"], [20, 80, 320]),
        ("juwels", ["--signal=B:USR1@1200"], [35, 140, 560]),
        ("lonestar6", [], [20, 80, 320]),
        ("leonardo", ["--qos=boost_qos_dbg"], [20, 30]),
        ("local", ["-c1"], [20]),
        ("juwels", ["--time=90"], [90, 90, 90]),
        ("juwels", ["--chain=2"], [20, 80]),
        ("juwels", ["--chain=5", "--time=7"], [7] * 5),
        ("juwels", ["--checkpoint.enable=false"], [65]),
    ],
)
def test_a_tiny_run_asks_for_little(asked, site, options, minutes):
    assert asked(site, *options)["time_limits"] == [60 * limit for limit in minutes]


def test_only_what_the_user_and_the_site_leave_open_grows(asked):
    def growth(*words):
        record = asked(*words)
        return record["extends"], record["longest_seconds"]

    assert growth("juwels") == (True, 24 * HOUR)
    assert growth("juwels", "--time=60") == (True, None)
    assert growth("juwels", "--chain=4") == (False, 24 * HOUR)
    assert growth("lonestar6") == (False, 48 * HOUR)


@pytest.mark.parametrize(("site", "longest"), [("juwels", 24), ("jupiter", 12), ("lonestar6", 48), ("capella", 8)])
def test_a_long_run_gets_more_than_check_estimates(asked, job, site, longest):
    flags = [*LONG, "--training.steps=2e6", "--training.seq_len=4096"]
    hours = json.loads(in_process("check", job, f"--cluster={site}", "--json", *flags).stdout)["estimate"]["hours"]
    limits = asked(site, *flags, "--checkpoint.interval=1000")["time_limits"]
    assert set(limits) == {longest * HOUR} and 2 * hours < sum(limits) / HOUR < 12 * hours
    assert "submit it again" in asked(site, *flags, "--chain=1")["said"]


def test_validation_and_saves_take_time_too(asked, other_tokens):
    def first(*flags):
        steps = ["--training.steps=20000", "--training.max_epochs=1e9", "--checkpoint.interval=20000"]
        return asked("juwels", *steps, *flags)["time_limits"][0]

    plain = first()
    assert first("--checkpoint.interval=10") > plain + HOUR
    assert first(f"--validation.data_prefix={other_tokens}", "--validation.freq=10") > plain


def test_the_jobs_cover_the_work_within_the_limits():
    rng, profile = random.Random(0), load_profile("lonestar6")
    for _ in range(500):
        site = replace(profile, jobs_can_submit=rng.random() < 0.5)
        resources = resolve_resources(site, Request(partition=rng.choice(list(site.partitions))))
        work, chain = 10 ** rng.uniform(-1, 7), rng.choice([None, 1, 3])
        limits = size_jobs(work, resources, "chain", chain).time_limits
        assert limits == sorted(limits) and limits[-1] <= resources.seconds
        assert len(limits) == chain if chain else len(limits) <= (resources.max_jobs or 50)
        is_all_that_fits = len(limits) == (chain or resources.max_jobs or 50) and limits[-1] == resources.seconds
        assert sum(limits) > (2 if site.jobs_can_submit and not chain else 8) * work or is_all_that_fits


def test_a_sweep_sizes_each_run_and_fits_the_queue(job):
    def limits(*options):
        facts = json.loads(in_process("sweep", job, "--dry-run", "--json", *options).stdout)
        return [run["time_limits"] for run in facts["runs"]]

    short, long = limits("--cluster=juwels", "--grid=training.steps=10,1e6", *LONG)
    assert short[0] == 1200 and long[0] > 10 * HOUR
    crowded = limits("--cluster=lonestar6", "-p", "gpu-a100-small", "--grid=debug.seed=1,2,3,4,5,6")
    assert [len(chain) for chain in crowded] == [2] * 6


def test_a_local_sweep_without_an_image_trains_in_this_python(job, tmp_path):
    words = ["sweep", job, "--local", "--grid=optimizer.lr=1e-3", "--training.steps=2"]
    in_process(*words)
    assert json.loads((tmp_path / "run/sweep/optimizer.lr=0.001/status.json").read_text())["state"] == "finished"
    assert "There is no image" in in_process(*words, "--image=mine.sif", code=2).stderr


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ("leonardo", {"--partition": "lrd_all_serial", "--cpus-per-task": "4", "--time": "04:00:00"}),
        ("lonestar6", {"--partition": "normal"}),
        ("juwels", {"--partition": "batch"}),
        ("marenostrum5", {"--partition": "gpp", "--qos": "gp_ehpc"}),
    ],
)
def test_work_without_gpus_goes_to_a_cpu_partition(job, byte_tokenizer, site, expected):
    def options(*words):
        return header(in_process("submit", f"--cluster={site}", "--dry-run", *words).stdout)

    tokenize = ["tokenize", "texts.jsonl", "--tokenizer", byte_tokenizer, "--output=tokens"]
    assert expected.items() <= options(*tokenize).items() and "--gres" not in options(*tokenize)
    assert options(job, "--training.device=cpu")["--partition"] == expected["--partition"]
    for words in (["--gpus-per-node=1", *tokenize], ["generate", "run"], ["doctor"], [job]):
        assert options(*words)["--partition"] == load_profile(site).partition().name


def test_what_the_cpu_partition_cannot_give_comes_from_the_gpu_nodes():
    script = in_process("submit", "--cluster=leonardo", "--dry-run", "-t600", "export", "run", "--output=m").stdout
    assert {"--partition": "boost_usr_prod", "--gres": "gpu:1"}.items() <= header(script).items()


def test_a_dry_run_elsewhere_lets_an_unlisted_partition_and_qos_through(job):
    result = in_process("submit", job, "--cluster=leonardo", "--dry-run", "-p", "dcgp_usr_prod", "--qos=qos_lowprio")
    assert {"--partition": "dcgp_usr_prod", "--qos": "qos_lowprio"}.items() <= header(result.stdout).items()
    assert "cannot be asked from here" in result.stderr


def test_the_doctor_asks_for_minutes():
    assert header(in_process("submit", "--cluster=juwels", "--dry-run", "doctor").stdout)["--time"] == "00:15:00"
