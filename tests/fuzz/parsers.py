"""Each entry sets a folder up, and gives a maker of inputs, their reader, and its share of the rounds."""

import json
import struct

import tomli
from click.testing import CliRunner

from oellm.cli import check
from oellm.cluster.monitoring.continuation import ThisJob
from oellm.cluster.sites.profile import load_profile, read_profile
from oellm.cluster.slurm import accounting, sbatch_options
from oellm.cluster.slurm import commands as slurm
from oellm.cluster.slurm.capacity import parse_nodes
from oellm.cluster.slurm.durations import for_slurm, in_words, parse_duration
from oellm.config.cluster_paths import read_cluster_paths
from oellm.config.foreign.keys import ALL_KEYS
from oellm.config.job_paths import paths_of
from oellm.config.load import load_job
from oellm.config.schema import KEYS
from oellm.data.store.corpus import verify_files
from oellm.data.store.indexed import read_index
from oellm.data.store.manifest import write_manifest
from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from oellm.places import PROFILES
from oellm.run.gpu_use import parse_gpus
from oellm.run.layout import first_host
from tests.fuzz.harness import mutated
from tests.support.commands import ROOT
from tests.support.jobs import TINY, write_job
from tests.support.token_files import write_pair

NUMBERS = ["0", "1", "2", "3", "-1", "-2", "0.5", "1e4", "1e9", "1e18", "1e19", "1e-320", "1e999", "nan", "-inf"]
WORDS = [
    *("", " ", "None", "true", "False", "x", "a,b", ",", "1 2", "²", "\0", "\udcff", "\n", "9" * 5000, "x" * 5000),
    *("~", "~nobody-at-all", "$HOME", "<YOUR_PROJECT>", "op", "tokens", "tokens/chunk_0000", "job.toml", "a/b"),
]
TOML_VALUES = [
    *NUMBERS,
    *(json.dumps(word) for word in WORDS),
    *(
        "true",
        "false",
        "[]",
        "{}",
        "[[]]",
        "[1, 'a']",
        "[{}]",
        "[{name = 1}]",
        "{a = {b = 1}}",
        "2026-01-01",
        "07:32:00",
    ),
    *("9" * 5000, "0x" + "f" * 5000, "[" * 300 + "]" * 300, "[" * 5000, "['a{9999999999999}']", "'''\n[a]\n'''"),
]
TOML_PIECES = [
    *(piece.encode() for piece in ("\n", "\r", "\r\n", "\ufeff", "\u201c", "\u00a0", ".a" * 2000, '"\\' * 5000)),
    *(b"[", b"]", b"[[", b"]]", b"{", b"}", b'"', b"'", b'"""', b"'''", b"\\", b"#", b"=", b".", b"-", b",", b""),
    *(b"\0", b"\xff\xfe", b"\xe9", b'\n"" = 1\n', b"\n[[a]]\n[a.b]\n", b"\nformat_version = true\n"),
]
JOB = b"""[job]
custom_config_module = "titan_oellm.configs.oellm_job_config"
[training]
steps = 1e4 # ten thousand
[[data.sources]]
name = "a"
path = [
  "tokens",
]
[[validation.datasets]]
name = "b"
dataloader = "MMapDataset"
[lr_scheduler]
warmup_steps = 3
"""


LONG_HEADER = b"\n[" + b"x" * 500_000 + b"]\n" + b"".join(b"a%d = 1\n" % n for n in range(2000))


def _edited_toml(generator, samples):
    """With one value or one header replaced, or with damaged bytes."""
    if generator.random() < 0.4:
        return mutated(generator, samples, TOML_PIECES)
    lines = generator.choice(samples).decode().splitlines()
    place = generator.randrange(len(lines))
    name = lines[place].partition("=")[0].strip("[]")
    lines[place] = generator.choice(
        [f"{name} = {generator.choice(TOML_VALUES)}"] * 4 + [f"[{name}]", f"[[{name}]]", ""]
    )
    return "\n".join(lines).encode()


def _read_job(path, flags=()):
    job = load_job(path, flags)
    paths_of(job)
    return tomli.loads(job.to_toml().encode().decode())


def job_files(folder):
    names, special = sorted(ALL_KEYS), [LONG_HEADER]

    def make(generator):
        if special:
            return special.pop()
        if generator.random() < 0.5:
            return _edited_toml(generator, [JOB])
        return f"{generator.choice(names)} = {generator.choice(TOML_VALUES)}".encode()

    def read(content):
        (folder / "job.toml").write_bytes(content)
        return _read_job(folder / "job.toml")

    return make, read, 1


def _flags(generator, names):
    words = []
    for name in generator.sample(names, generator.randint(1, 2)):
        key = ALL_KEYS[name]
        fitting = {"int": NUMBERS, "float": NUMBERS, "bool": ["true", "false"]}.get(key.kind, key.choices or WORDS)
        value = generator.choice(fitting if generator.random() < 0.8 else NUMBERS + WORDS)
        words += generator.choice([[f"--{name}={value}"], [f"--{name.replace('_', '-')}", value]])
    return words


def overrides(folder):
    names, job = sorted(ALL_KEYS), write_job(folder / "job.toml", {})

    def make(generator):
        words = _flags(generator, names)
        if generator.random() < 0.3:
            words[0] = mutated(generator, words[:1], ["", "-", "=", ".", ".no-", "no_", "\0", "plugin."])
        return words

    return make, lambda words: _read_job(job, words), 1


def _write_tokens(folder):
    write_pair(folder / "tokens/chunk_0000", [[n % 256] * (n % 9 + 1) for n in range(60)])
    return folder / "tokens"


def checked_jobs(folder):
    """Values that are well formed, and may still be absurd, through all of `oellm check`."""
    (folder / "tokenizer").mkdir()
    paths = {
        "model.tokenizer_path": write_byte_tokenizer(folder / "tokenizer"),
        "data.chunks_dir": _write_tokens(folder),
    }
    job = write_job(folder / "job.toml", {**TINY, **paths, "training.global_batch_size": None})
    names = [name for name, key in KEYS.items() if key.kind != "tables" and name != "job.plugin"]
    settings = [
        [],
        ["--model.name=gpt_plus"],
        ["--model.moe_enabled", "--data.packing=best_fit"],
        ["--parallelism.pipeline_parallel_degree=2", "--job.custom_config_module=titan_oellm.configs"],
        ["--validation.enable", "--validation.data_source=split", "--validation.split_samples=3"],
    ]

    def read(words):
        try:
            return not CliRunner().invoke(check.command, [str(job), *words], catch_exceptions=False).exit_code
        except OSError:  # The command line reports these with the file's name.
            return False

    return lambda generator: generator.choice(settings) + _flags(generator, names), read, 0.25


def cluster_paths(folder):
    sample = (ROOT / "user/example/cluster_paths.toml").read_bytes().replace(b"$", b"").replace(b"<YOUR_PROJECT>", b"p")
    sample = sample.replace(b"train_chunks =", b"min_doc_len = 3\ndataloader = 'MMapDataset'\ntrain_chunks =")
    (folder / "user").mkdir()

    def read(content):
        (folder / "user/cluster_paths.toml").write_bytes(content)
        paths = read_cluster_paths("juwels")
        found = [paths.job_variables(), paths.text("cluster", "account"), paths.path("cluster", "output_dir")]
        return [*found, paths.tokenizer("neox"), paths.dataset("slimpajama", "neox"), paths.benchmarks(None)]

    return lambda generator: _edited_toml(generator, [sample]), read, 1


def profiles(folder):
    samples = [path.read_bytes() for path in (PROFILES / "leonardo.toml", ROOT / "user/example/my-site.toml")]
    samples.append(b'based-on = "juwels"\n["partitions.booster"]\nmax-nodes = 1e2\n[qos]\nshort.max_time = "30"')

    def read(content):
        (folder / "site.toml").write_bytes(content)
        return read_profile(folder / "site.toml").partition()

    return lambda generator: _edited_toml(generator, samples), read, 1


def token_indexes(folder):
    prefix = write_pair(folder / "tokens", [[1, 2, 3], [], [4], [5, 6]])
    sound, size = (folder / "tokens.idx").read_bytes(), (folder / "tokens.bin").stat().st_size
    numbers = [0, 1, 2, 3, 4, 5, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
    fields = [(9, 8), (17, 1), (18, 8), (26, 8), *((34 + 4 * n, 4) for n in range(4))]
    fields += [(50 + 8 * n, 8) for n in range(9)]

    def make(generator):
        if generator.random() < 0.3:
            return mutated(generator, [sound, sound[: generator.randrange(len(sound))]], [b"", b"\0", b"\xff" * 8])
        content = bytearray(sound)
        for place, width in generator.sample(fields, generator.randint(1, 2)):
            content[place : place + width] = struct.pack("<Q", generator.choice(numbers))[:width]
        return bytes(content)

    def read(content):
        (folder / "tokens.idx").write_bytes(content)
        index = read_index(prefix)
        assert index.lengths.min(initial=0) >= 0 and index.starts.min(initial=0) >= 0
        assert index.lengths.sum() * 2 == size or index.dtype != "uint16"  # No token is lost.
        return index

    return make, read, 1


def manifests(folder):
    tokens = _write_tokens(folder)
    (file,) = verify_files([str(tokens)]).files
    chunk = {name: getattr(file, name) for name in ("documents", "tokens", "bin_sha256", "idx_sha256")}
    write_manifest(tokens, [{"name": "chunk_0000", **chunk}], eos_id=256, tokenizer={"name": "a", "digest": "b"})
    sound = (tokens / "manifest.json").read_bytes()
    values = [None, True, -1, 2**70, 0.5, [], [[]], {}, {"name": []}, *WORDS]

    def make(generator):
        if generator.random() < 0.3:
            return mutated(generator, [sound], [b"", b"[" * 5000, b'"', b"\xff", b"9" * 5000, b"\0"])
        manifest = json.loads(sound)
        table = generator.choice([manifest, manifest["chunks"][0], manifest["tokenizer"]])
        table[generator.choice(list(table))] = generator.choice(values)
        return json.dumps(manifest).encode()

    def read(content):
        (tokens / "manifest.json").write_bytes(content)
        try:
            return verify_files([str(tokens)])
        except OSError:  # The command line reports these with the file's name.
            return False

    return make, read, 0.25


def slurm_output(folder):
    profile = load_profile("lonestar6")
    pieces = [*"| \n/:-(),[]7²\0.=", "", "9" * 5000, "(" * 20000, "[1" * 5000, "gpu:", "gres/gpu:" * 3000, "idle"]
    samples = [
        "7|PENDING|2|1-00:01:00|2027-01-01T00:00:00|None",
        "a b* idle 0/1/0/1 1 0 gpu:a100:4(S:0-1) gpu:a100:1(IDX:0)",
        "a|gpu-a100|1|1|8|cpu=8,gres/gpu:a100=4",
        "0, GPU-a, 1, 2, 3",
        "project|0.5",
        "7|gpu|100|0|Priority",
        "JobId=7\n JobState=COMPLETING Reason=None Restarts=0\n StdOut=/a/%j.log",
    ]

    def read(output):
        slurm.call = lambda *_, **__: output
        job = ThisJob("7", 0, output)
        first_host(output)
        found = [[queued.why_waiting for queued in slurm.own_jobs()], parse_nodes(output, profile), job.log]
        found += [accounting.spending(profile, "now"), accounting.fair_shares(), accounting.priorities()]
        return any([*found, job.is_cancelled, parse_gpus(output, "0")])

    return lambda generator: mutated(generator, samples, pieces), read, 1


def durations(folder):
    def read(text):
        if (seconds := parse_duration(text)) is not None:
            assert parse_duration(for_slurm(seconds)) == seconds and in_words(seconds)
            return True
        return False

    samples, pieces = (
        ["90", "1:30", "1:02:03", "2-3", "24854-23:59:59", "UNLIMITED"],
        [*"0:- ٣\n", "", "9" * 8, "9" * 5000],
    )
    return lambda generator: mutated(generator, samples, pieces), read, 1


def sbatch_arguments(folder):
    samples = ["-N2", "-t", "--mem=4G", "--exclusive", "--comment", "a b", "--"]

    def make(generator):
        return [mutated(generator, samples, [*"-=\"'\\ \n\0é", ""]) for _ in range(generator.randint(1, 2))]

    def read(given):
        words, options = [long for word in given for long in sbatch_options.long_form(word)], {}
        while words:
            options.update([sbatch_options.take_option(words)])
        assert sbatch_options.from_list(sbatch_options.as_arguments(options)) == options
        header = sbatch_options.as_header(options)
        assert "\n".join(header).count("\n") == len(options) - 1
        return header

    return make, read, 1


PARSERS = {
    parser.__name__: parser
    for parser in (
        *(job_files, overrides, checked_jobs, cluster_paths, profiles),
        *(token_indexes, manifests, slurm_output, durations, sbatch_arguments),
    )
}
