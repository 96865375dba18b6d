"""Prepares a network whose matrices get levels, a layer at a time.

Each layer is first packed with 8 bits, and a sample of tokens runs through it. What its
matrices took then says how to round them. So the file is read twice, but the second time from the page cache.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from intelgemm import _core
from intelgemm._base.progress import Progress, ProgressBar
from intelgemm._base.threads import map_on_threads
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._graph.declaration import Declaration
from intelgemm._graph.sections import Section, SectionRunner, sections_of
from intelgemm._layers.dtypes import Array
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._planning.precision import Precision
from intelgemm._weights.calibration import Calibration, calibrate
from intelgemm._weights.parameters import Matrix, Needs, Reading
from intelgemm._weights.preparing import Preparer, read_vectors
from intelgemm._weights.recipe import FAST, Recipe
from intelgemm._weights.stores import PackedWeights

_RANDOM_PIECES = 2
_RANDOM_LENGTH = 128
_OCTAVES = 9  # of the vocabulary, from its end down
_SAMPLED_MATRICES = 4  # of those that take the same rows; a mixture has hundreds


@dataclass(frozen=True)
class Sample:
    pieces: list[list[int]]  # each runs from an empty cache
    further_directions: int = 0  # as `calibrate` takes it


def opening_tokens(checkpoint: Checkpoint, vocab_size: int) -> list[int]:
    """The token with which the config says that a text begins, if it does."""
    inner = checkpoint.config.get("text_config")
    for config in (checkpoint.config, inner if isinstance(inner, dict) else {}):
        token = config.get("bos_token_id")
        if type(token) is int and 0 <= token < vocab_size:
            return [token]
    return []


def random_pieces(checkpoint: Checkpoint, vocab_size: int, count: int, length: int) -> list[list[int]]:
    """Tokens whose chances fall with their ids, as in text. Every other piece has the model's opening.

    The raw bits are the same in every release of NumPy.
    """
    octaves, places = np.random.PCG64(0).random_raw((2, count, length))
    ends = np.maximum(np.uint64(vocab_size) >> octaves % np.uint64(_OCTAVES), np.uint64(1))
    pieces: list[list[int]] = (places % ends).tolist()
    opening = opening_tokens(checkpoint, vocab_size)
    return [(opening + piece)[:length] if index % 2 else piece for index, piece in enumerate(pieces)]


def _with_repeats(piece: list[int]) -> list[int]:
    """Its last three eighths copy earlier ones. Some heads and units act only on what a text repeats."""
    size = len(piece) // 8
    return [token for eighth in (0, 1, 2, 3, 4, 1, 4, 2) for token in piece[eighth * size :][:size]]


def random_sample(checkpoint: Checkpoint, vocab_size: int) -> Sample:
    """It serves nearly as well as real text, and takes no tokenizer and no pass over the whole model."""
    pieces = random_pieces(checkpoint, vocab_size, _RANDOM_PIECES, _RANDOM_LENGTH)
    return Sample(list(map(_with_repeats, pieces)))


def _unbalanced(reading: Reading, column_factors: Array | None) -> Reading:
    if column_factors is None:
        return reading
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        return replace(reading, rows=reading.rows * column_factors)


class _Reference:
    """The model at 8 bits, of which only one section is in memory at a time."""

    def __init__(
        self, declaration: Declaration, checkpoint: Checkpoint, team: Team, pieces: list[list[int]]
    ) -> None:
        self._checkpoint = checkpoint
        self._team = team
        self._recipe = Recipe.of_decoder(LayerOptions(team, FAST, Precision(bits=8)), checkpoint)
        self._vectors = read_vectors(checkpoint, declaration.needs())
        self._runner = SectionRunner(declaration, pieces)

    def _load(self, section: Section) -> tuple[PackedWeights, Preparer]:
        weights = PackedWeights(FAST, self._team)
        weights.vectors = self._vectors
        preparer = Preparer(self._checkpoint, self._recipe, weights, page_cache=None)
        preparer.add_all(section.needs)
        return weights, preparer

    def logits(self, section: Section) -> Array:
        weights, _ = self._load(section)
        return self._runner.run(section, weights).logits

    def calibrations(
        self, section: Section, wanted: Container[Matrix], further_directions: int
    ) -> dict[Matrix, Calibration]:
        weights, preparer = self._load(section)

        def calibrations_from(reading: Reading) -> dict[Matrix, Calibration]:
            matrices = [matrix for matrix in reading.matrices if matrix in wanted]
            if not matrices:
                return {}
            unbalanced = _unbalanced(reading, preparer.column_factors(matrices[0]))
            sampled = list(map(preparer.weight_of, matrices[:_SAMPLED_MATRICES]))
            return dict.fromkeys(matrices, calibrate(unbalanced, sampled, further_directions))

        found: dict[Matrix, Calibration] = {}
        threads = len(self._team.cpus)
        readings = iter(self._runner.run(section, weights).readings)
        while some := list(islice(readings, threads)):  # each holds its rows
            for calibrations in map_on_threads(calibrations_from, some, threads):
                found |= calibrations
        return found


def add_calibrated(
    preparer: Preparer, declaration: Declaration, needs: Needs, sample: Sample, progress: Progress
) -> None:
    """As `preparer.add_all`, for a network in which some matrices get levels."""
    sections = sections_of(declaration, needs)
    wanted = set(filter(preparer.gets_levels, needs.matrices))
    reference = _Reference(declaration, preparer.checkpoint, preparer.store.team, sample.pieces)
    for section in sections:
        calibrations = reference.calibrations(section, wanted, sample.further_directions) if wanted else {}
        wanted.difference_update(section.needs.matrices)
        preparer.add_all(section.needs, progress, calibrations)


def reference_logits(
    declaration: Declaration, checkpoint: Checkpoint, team: Team, pieces: list[list[int]], bar: ProgressBar
) -> Array:
    """Every token's logits, from the model at 8 bits. All of that need not fit in memory."""
    sections = sections_of(declaration, declaration.needs())
    reference = _Reference(declaration, checkpoint, team, pieces)
    with bar(len(sections)) as progress:
        for section in sections:
            progress("running the source")
            logits = reference.logits(section)
    return logits
