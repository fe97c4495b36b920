"""Ranks forked from one process that has imported the trainer, which saves the seconds that torchrun costs."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import traceback
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

from oellm.config.load import load_job
from oellm.files import read_record
from oellm.planning.choices import for_device
from oellm.planning.degrees import REPLICATE
from oellm.planning.plan import make_plan
from oellm.run.layout import Layout
from oellm.training import worker
from tests.support.commands import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


class RankError(Exception):
    pass


def _rank(function, arguments, rank, ranks, port, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    screen = os.open(folder / "screen", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(screen, 1)
    os.dup2(screen, 2)
    try:
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(*arguments)))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Ranks:
    """Starts `function(*arguments)` on every rank. Leaving the block kills what is left of them."""

    def __init__(self, ranks, function, *arguments):
        from torch.distributed import TCPStore

        self._folder = tempfile.TemporaryDirectory()
        folder, listener = Path(self._folder.name), socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        before = dict(os.environ)  # The first start also starts the server, which inherits these.
        os.environ.update(PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        self.processes = [
            _CONTEXT.Process(target=_rank, args=(function, arguments, rank, ranks, port, folder))
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()
        os.environ.clear()
        os.environ.update(before)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def results(self, timeout=240):
        folder, running = Path(self._folder.name), {process.sentinel: process for process in self.processes}
        while running:
            ended = [running.pop(sentinel) for sentinel in wait(running, timeout)]
            for process in ended:
                process.join()
            if not ended or any(process.exitcode for process in ended):
                raise RankError((folder / "screen").read_text() or "A rank was killed, or hangs.")
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(len(self.processes))]


def on_ranks(ranks, function, *arguments):
    with Ranks(ranks, function, *arguments) as started:
        return started.results()


def plan_for(job_file, *overrides, ranks=1):
    job = load_job(job_file, overrides)
    job = for_device(job, on_gpus=False)
    return make_plan(job, ranks)


def work(plan, prepare=None):
    """What torchrun would start. `prepare` runs first, to plant a fault."""
    if prepare:
        prepare()
    if plan.job[REPLICATE] is None:  # A tiny model would always be replicated, and no test would reach FSDP.
        plan = replace(plan, job=plan.job.with_values({REPLICATE: 1}))
    with tempfile.TemporaryDirectory() as name:
        private, rank = Path(name), os.environ["RANK"]
        (private / worker.HANDOVER).write_bytes(pickle.dumps((plan, Layout("test"), os.getppid())))
        if worker.main(private):
            message = read_record(private / f"failure-{rank}.json")["message"]
            log = plan.run.logs / f"rank-{rank}.log"
            raise RankError(log.read_text() if "the traceback is in" in message else message)


def start_training(job_file, *overrides, ranks=1, prepare=None):
    plan = plan_for(job_file, *overrides, ranks=ranks)
    plan.run.path.mkdir(parents=True, exist_ok=True)
    plan.run.lock.touch()
    return plan, Ranks(ranks, work, plan, prepare)


def train(job_file, *overrides, ranks=1, prepare=None):
    """Returns the run folder."""
    plan, started = start_training(job_file, *overrides, ranks=ranks, prepare=prepare)
    with started:
        started.results()
    return plan.run.path
