"""Random JSON Schemas of an object, each with a random value that fits it."""

KEYS = ["a", "b", "ab", "city", "größe", "max-items", "x.y", "type", "description", "k1", "k2"]
STRINGS = [
    "",
    "é",
    "3.10",
    "a < b",
    "</",
    "two\nlines",
    '"quoted"',
    "back\\slash",
    "🙂",
    " padded ",
    "007",
    "{a: 1}",
]
# Without quotes, these could be taken for another type. So only a plain string has them.
LIKE_OTHER_TYPES = ["12", "null", "true", "[1]", '{"a": 1}']
PATTERNS = {r"^[a-zé]{2,4}$": "été", r"\d\d": "a12b", r"^(on|off)-\w+$": "on-x_1", r"^[^0-9]*$": 'ü"\\'}


def _string(random, is_alone):
    text = random.choice(STRINGS + LIKE_OTHER_TYPES * is_alone)
    pattern = random.choice(list(PATTERNS))
    return random.choice(
        [
            ({"type": "string"}, text),
            ({"type": "string", "minLength": len(text), "maxLength": len(text) + random.randrange(3)}, text),
            ({"enum": [text, text + "x", "other"]}, text),
            ({"type": "string", "pattern": pattern}, PATTERNS[pattern]),
            ({"type": "string", "format": "date"}, "2024-02-29"),
        ]
    )


def _scalar(random):
    number = random.randrange(-50, 50)
    return random.choice(
        [
            ({"type": "integer"}, random.choice([number, 1234567890123456789])),
            ({"type": "integer", "minimum": number - 3, "maximum": number + 90}, number),
            ({"type": "number"}, number / 8),
            ({"type": "number", "exclusiveMinimum": -100}, number + 0.5),
            ({"type": "boolean"}, number > 0),
            ({"const": number}, number),
            ({"type": ["integer", "null"]}, None),
        ]
    )


def _object(random, depth, definitions):
    members = {key: _any(random, depth, definitions) for key in random.sample(KEYS, random.randrange(1, 5))}
    required = [key for key in members if random.random() < 0.6]
    schema = {
        "type": "object",
        "properties": {key: each for key, (each, _) in members.items()},
        "required": required,
    }
    given = [key for key in members if key in required or random.random() < 0.6]
    value = {key: members[key][1] for key in random.sample(given, len(given))}
    if random.random() < 0.6:
        return schema | {"additionalProperties": False}, value
    return schema | {"additionalProperties": {"type": "integer"}}, value | {"extra": 7}


def _any(random, depth, definitions, is_alone=True):
    kind = random.choice(
        ["string", "string", "scalar", *["object", "array", "reference", "union"] * (depth > 0)]
    )
    if kind == "string":
        return _string(random, is_alone)
    if kind == "scalar":
        return _scalar(random)
    if kind == "object":
        return _object(random, depth - 1, definitions)
    schema, value = _any(random, depth - 1, definitions, is_alone and kind != "union")
    if kind == "array":
        count = random.randrange(3)
        return {"type": "array", "items": schema, "minItems": random.randint(0, count), "maxItems": 3}, [
            value
        ] * count
    if kind == "union":
        return {"anyOf": [schema, {"type": "null"}]}, random.choice([value, None])
    definitions[name := f"d{len(definitions)}"] = schema
    return {"$ref": f"#/$defs/{name}"}, value


def with_a_value(random):
    definitions = {}
    schema, value = _object(random, 2, definitions)
    return schema | {"$defs": definitions}, value
