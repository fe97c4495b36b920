"""Every input must give a result or a UserError, within a cap on memory and on CPU time."""

import contextlib
import io
import random
import resource
import signal
import traceback

from oellm.errors import UserError

MAX_EXTRA_BYTES = 512 << 20
MAX_CPU_SECONDS = 3  # For one input. Time on the clock would depend on the machine's other work.


class Hang(BaseException):
    """No handler of the product may catch it."""


def cap_memory():
    with open("/proc/self/statm") as status:
        limit = int(status.read().split()[0]) * resource.getpagesize() + MAX_EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _give_up(*_):
    raise Hang


def fuzz(make_input, parse, rounds, seed, cpu_seconds=MAX_CPU_SECONDS):
    """How many inputs were read and refused, and for each place that failed, its shortest input."""
    generator, outcome = random.Random(seed), {"read": 0, "refused": 0, "faults": {}}
    signal.signal(signal.SIGPROF, _give_up)
    for _ in range(rounds):
        given = make_input(generator)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                outcome["read" if parse(given) else "refused"] += 1
        except UserError:
            outcome["refused"] += 1
        except (Exception, Hang) as error:
            signal.setitimer(signal.ITIMER_PROF, 0)
            frames = traceback.extract_tb(error.__traceback__)
            last = next((frame for frame in reversed(frames) if "/oellm/" in frame.filename), frames[-1])
            place, shown = f"{type(error).__name__} in {last.name}: {last.line}", ascii(given)[:1000]
            outcome["faults"][place] = min(outcome["faults"].get(place, shown), shown, key=len)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return outcome


def mutated(generator, samples, pieces):
    """One of `samples`, text or bytes, with up to three pieces put in or over it."""
    text = generator.choice(samples)
    for _ in range(generator.randint(0, 3)):
        place = generator.randrange(len(text) + 1)
        text = text[:place] + generator.choice(pieces) + text[place + generator.choice((0, 0, 1, 2, 8)) :]
    return text
