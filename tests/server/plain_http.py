"""Requests to a server on the loopback address."""

import http.client
import json
import re

from talkers import END, HELLO

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"messages": HELLO, "logit_bias": {END: -100}, "stream": True}


def start(address, path, body=None, **headers):
    connection = http.client.HTTPConnection(address.removeprefix("http://"), timeout=120)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", path, data, {"Authorization": "Bearer secret"} | headers
    )
    return connection


def send(*arguments, **headers):
    connection = start(*arguments, **headers)
    reply = connection.getresponse()
    text = reply.read().decode()
    connection.close()
    return reply.status, text


def events(text):
    *chunks, last = re.findall(r"^data: (.*)\n\n", text, re.MULTILINE)
    assert last == "[DONE]"
    return chunks


def metric(address, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)", send(address, "/metrics")[1], re.MULTILINE)[1])


def answer(address, path, body=None):
    status, text = send(address, path, body)
    assert status == 200, text
    return json.loads(text)


def patched(**constants):
    """Lines that change some of the server's limits before it starts."""
    return "".join(
        f"from intelgemm._server import connection; connection.{name} = {value}\n"
        for name, value in constants.items()
    )
