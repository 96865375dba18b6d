"""One request while the engine has it."""

from collections.abc import Callable, Hashable
from time import perf_counter

from intelgemm import _core
from intelgemm._engine.drafts.matcher import Matcher
from intelgemm._engine.drafts.odds import Draft
from intelgemm._engine.requests import MAX_GUESSES, PromptScores, Request, Token, Usage
from intelgemm._engine.sampler import Sampler, scored
from intelgemm._graph.cache import Cache
from intelgemm._graph.runner import Logits, Runner
from intelgemm._models.generation import TokenRules

Restrict = Callable[[Logits], None]  # sets the logits of the tokens that may not come next to -inf


class Job:
    """Any thread may cancel it. All else is for the thread that runs the engine."""

    def __init__(self, request: Request, restrict: Restrict | None = None, group: Hashable = None) -> None:
        """Jobs of one `group`, such as several answers to one prompt, share one place in the queue."""
        self.request = request
        self.group = object() if group is None else group
        self.tokens = request.prompt  # and then the answer. Siblings share the list until that begins
        self.max_tokens = request.max_tokens
        self.cache: Cache | None = None
        self.answered = 0  # the tokens of its answer so far
        self.cached_tokens = 0  # of its prompt, which an earlier job had prefilled
        self.passes = 0  # over the weights, that gave those tokens
        self.guesses = 0  # that those passes checked
        self.scored = 0  # the tokens of its prompt, after the first, that have their scores
        self.has_fixed_draft = request.sampling.draft is not None
        self.draft_limit = MAX_GUESSES if request.sampling.draft is None else request.sampling.draft
        self.uses_drafter = self.draft_limit > 0  # the one with a network, until that fails
        self.matcher = Matcher()
        self.drafts: list[Draft] = []  # of its last step
        self.is_stopped = False
        self.is_over = False
        self._restrict = restrict
        self._sampler: Sampler | None = None
        self._came_at = perf_counter()
        self._started_at: float | None = None
        self._first_token_at: float | None = None
        self._last_token_at: float | None = None

    def note_start(self) -> None:
        """Its prompt's turn has come, perhaps not for the first time."""
        self._started_at = self._started_at or perf_counter()

    def stop(self) -> None:
        """Ends the answer with the token that it just got, as at a stop string."""
        self.is_stopped = True

    def cancel(self) -> None:
        """Ends it at once. It gets no more events."""
        self.is_over = True

    @property
    def most_guesses(self) -> int:
        return max(min(self.draft_limit, self.max_tokens - self.answered - 1), 0)

    @property
    def length(self) -> int:
        """The most tokens that its cache has after its next step."""
        return len(self.tokens) + self.most_guesses

    @property
    def uncached(self) -> int:
        """The tokens that its cache lacks."""
        return len(self.tokens) - (0 if self.cache is None else len(self.cache))

    @property
    def unscored(self) -> int:
        """The tokens of its prompt that still need their scores."""
        return len(self.request.prompt) - 1 - self.scored if self.request.scores_prompt else 0

    @property
    def is_decoding(self) -> bool:
        """Whether its cache lacks only the answer's latest token."""
        return self.answered > 0 and self.cache is not None and self.uncached == 1

    @property
    def native_sampler(self) -> _core.Sampler | None:
        """It has one from its first token on."""
        return self._sampler.native if self._sampler else None

    def score_prompt(self, rows: Logits) -> PromptScores:
        """`rows` are the logits that predict its next unscored tokens."""
        tokens = self.request.prompt[self.scored + 1 : self.scored + 1 + len(rows)]
        self.scored += len(rows)
        count = self.request.top_logprobs or 0
        return PromptScores([scored(token, row, count) for token, row in zip(tokens, rows, strict=True)])

    def choose(self, logits: Logits, runner: Runner, rules: TokenRules) -> Token:
        """Adds the next token to the answer. It may change the logits."""
        if self._sampler is None:
            self._sampler = Sampler(runner, rules, self.request.sampling, self.tokens)
            self.tokens = self.tokens.copy()
            self._first_token_at = perf_counter()
        top_logprobs = self.request.top_logprobs
        changed = logits if top_logprobs is None else logits.copy()
        self._sampler.apply_biases_and_rules(changed, self.tokens)
        if self._restrict:
            self._restrict(changed)
        token = self._sampler.choose(changed, len(self.tokens))
        self.tokens.append(token)
        self.answered += 1
        self._last_token_at = perf_counter()
        return Token(token) if top_logprobs is None else scored(token, logits, top_logprobs)

    def release(self) -> None:
        """Frees all that only running needs."""
        self.cache = None
        self._sampler = None
        self._restrict = None
        self.matcher = Matcher()

    def usage(self) -> Usage:
        """So far. A phase that has not ended counts until now."""
        now = perf_counter()
        started_at = self._started_at or now
        first_token_at = self._first_token_at or now
        return Usage(
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self.cached_tokens,
            answer_tokens=self.answered,
            passes=self.passes,
            guesses=self.guesses,
            queue_seconds=started_at - self._came_at,
            prompt_seconds=first_token_at - started_at,
            answer_seconds=(self._last_token_at or first_token_at) - first_token_at,
        )
