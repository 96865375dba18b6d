"""DeepSeek's three formats of calls, and a chat template for V3.2, whose files have none."""

from intelgemm._text.formats.calls import CallFormat, CallLayout
from intelgemm._text.formats.frames import GAP, NEWLINE, SLOT, Gap
from intelgemm._text.formats.notations import JSON, Pairs


def _tag(words: str) -> str:
    """Its tags have full-width bars, and a low block for each space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS_BEGIN = _tag("tool calls begin")
_CALLS_END = _tag("tool calls end")
_CALL_BEGIN = _tag("tool call begin")
_CALL_END = _tag("tool call end")
_SEPARATOR = _tag("tool sep")
_DSML = "\uff5cDSML\uff5c"

R1 = CallFormat(
    name="DeepSeek V3 and R1",
    signs=(_SEPARATOR, "```"),
    opening=(_CALLS_BEGIN, GAP),
    layout=CallLayout(
        head=(_CALL_BEGIN, "function", _SEPARATOR, SLOT, NEWLINE, "```json", NEWLINE),
        notation=JSON,
        tail=(NEWLINE, "```", GAP, _CALL_END),
    ),
    separator=(NEWLINE,),
    closing=(GAP, _CALLS_END),
)

V31 = CallFormat(
    name="DeepSeek V3.1",
    signs=(_CALLS_BEGIN,),
    opening=(_CALLS_BEGIN, GAP),
    layout=CallLayout(head=(_CALL_BEGIN, SLOT, _SEPARATOR, GAP), notation=JSON, tail=(GAP, _CALL_END)),
    separator=(GAP,),
    closing=(GAP, _CALLS_END),
)

V32 = CallFormat(
    name="DeepSeek V3.2",
    signs=(_DSML,),
    opening=(Gap("\n\n"), f"<{_DSML}function_calls>", NEWLINE),
    layout=CallLayout(
        head=(f'<{_DSML}invoke name="', SLOT, '">', NEWLINE),
        notation=Pairs(
            opening=(f'<{_DSML}parameter name="', SLOT, '" string="false">'),
            string_opening=(f'<{_DSML}parameter name="', SLOT, '" string="true">'),
            closing=f"</{_DSML}parameter>",
            separator=NEWLINE,
        ),
        tail=(f"</{_DSML}invoke>",),
    ),
    separator=(NEWLINE,),
    closing=(NEWLINE, f"</{_DSML}function_calls>"),
)

# It leaves the tools and the calls to rendering.py, and only shows their format.
_V32_TEMPLATE = r"""
{#- DSML_SIGN -#}
{%- set thinks = thinking if thinking is defined else enable_thinking | default(false) -%}
{%- set last = namespace(question=-1) -%}
{%- for message in messages if message.role != 'system' -%}
    {%- if message.role == 'user' -%}{%- set last.question = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{{- 'BEGIN_TAG' + messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\n\n') -}}
{%- for message in messages if message.role != 'system' -%}
    {%- set opens_reasoning = '<think>' if thinks and loop.index0 >= last.question else '</think>' -%}
    {%- set ends_a_run = loop.last or loop.nextitem.role != message.role -%}
    {%- if message.role == 'user' -%}
        {{- 'USER_TAG' + message.content + ('ASSISTANT_TAG' + opens_reasoning if ends_a_run else '') -}}
    {%- elif message.role == 'tool' -%}
        {{- '\n\n<function_results>' if loop.first or loop.previtem.role != 'tool' else '' -}}
        {{- '\n<result>' + message.content + '</result>' -}}
        {{- '\n</function_results>\n\n' + opens_reasoning if ends_a_run else '' -}}
    {%- elif message.role == 'assistant' -%}
        {%- if thinks and loop.index0 > last.question -%}
            {{- message.reasoning_content | default('') + '</think>' -}}
        {%- endif -%}
        {{- message.content + 'END_TAG' -}}
    {%- endif -%}
{%- endfor -%}
"""
_TAGS = {
    "DSML_SIGN": _DSML,
    "BEGIN_TAG": _tag("begin of sentence"),
    "END_TAG": _tag("end of sentence"),
    "USER_TAG": _tag("User"),
    "ASSISTANT_TAG": _tag("Assistant"),
}


def _with_tags(template: str) -> str:
    for placeholder, tag in _TAGS.items():
        template = template.replace(placeholder, tag)
    return template


TEMPLATES = {"deepseek_v32": _with_tags(_V32_TEMPLATE)}
