"""Text that a model writes itself, which shows its usual inputs without any file."""

from intelgemm._base.progress import ProgressBar
from intelgemm._engine.decoder import Decoder, engine_of
from intelgemm._engine.job import Job
from intelgemm._engine.requests import Failed, Request, Sampling, Token
from intelgemm._models.generation import TokenRules


def continued(net: Decoder, prompts: list[list[int]], length: int, bar: ProgressBar) -> list[list[int]]:
    """Each prompt, drawn on to so many tokens at a temperature of 1. No token stops it."""
    engine = engine_of(net, TokenRules())
    jobs = [
        Job(Request(prompt, length - len(prompt), Sampling(temperature=1, seed=seed, draft=0)))
        for seed, prompt in enumerate(prompts)
    ]
    pieces = {job: list(job.request.prompt) for job in jobs}
    for job in jobs:
        job.cache = net.new_cache()
        engine.add(job)
    with bar(length) as progress:
        while not engine.is_idle:
            progress("writing a sample")
            for job, event in engine.step():
                if isinstance(event, Failed):
                    raise event.error
                if isinstance(event, Token):
                    pieces[job].append(event.token)
    return list(pieces.values())
