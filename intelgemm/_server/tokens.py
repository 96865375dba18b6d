"""Between text and tokens, in vLLM's form."""

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._server.bodies import Body, parsed, require_an_open_turn
from intelgemm._server.dialect import Served
from intelgemm._text.options import Options


class _TokenizeBody(Body, kw_only=True):
    neutral = {"return_token_strs": False}  # noqa: RUF012

    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt. A template writes its own
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True


class _DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def tokenize(data: bytes, served: Served) -> Json:
    body = parsed(data, _TokenizeBody)
    served.require_model(body.model)
    require_an_open_turn(body.add_generation_prompt, body.continue_final_message)
    prompter = served.prompter
    options = Options(
        tools=body.tools,
        chat_template_kwargs=body.chat_template_kwargs,
        continue_final_message=body.continue_final_message,
    )
    if body.messages is not None and body.prompt is None:
        tokens = prompter.tokens_of_chat(body.messages, options)
    elif body.prompt is not None and body.messages is None:
        options.require_no_chat_options()
        tokens = prompter.tokenizer.encode(body.prompt, prompter.most_countable, body.add_special_tokens)
    else:
        raise ValueError("give either prompt or messages")
    return {"tokens": tokens, "count": len(tokens), "max_model_len": served.context}


def detokenize(data: bytes, served: Served) -> Json:
    body = parsed(data, _DetokenizeBody)
    served.require_model(body.model)
    checks.integer("the number of tokens", len(body.tokens), 0, served.prompter.most_countable)
    served.prompter.require_known(body.tokens)
    return {"prompt": served.prompter.tokenizer.decode(body.tokens)}
