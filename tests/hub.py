"""A stand-in for the Hub on the loopback address. It serves owner/name, with a folder for each branch."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(branches, failing=(), is_mirror=False, is_gated=False):
    """Gives the environment for a client. `branches/main` may be a link. `failing` files get status 503.

    A mirror gives no cause with its 404. All of it is down while there is a file `down` beside `branches`,
    which may hold the status.
    """

    def commit_of(folder):
        return hashlib.sha1(bytes(folder.resolve())).hexdigest()

    def folder_of(revision):
        return next((each for each in branches.iterdir() if commit_of(each) == revision), branches / revision)

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            if branches.with_name("down").exists():
                return int(branches.with_name("down").read_text() or 503), {}, b""
            if "/resolve/" not in self.path:
                folder = folder_of(
                    found[1] if (found := re.search(r"/(?:revision|tree)/(\w+)", self.path)) else "main"
                )
                names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
                listing = [{"type": "file", "path": name, "size": 0, "oid": ""} for name in names]
                answer = listing if "/tree/" in self.path else {"id": "owner/name", "sha": commit_of(folder)}
                return 200, {}, json.dumps(answer).encode()
            if is_gated:
                return 401, {"X-Error-Code": "GatedRepo"}, b""
            revision, name = self.path.partition("/resolve/")[2].split("/", 1)
            folder = folder_of(revision)
            headers = {"X-Repo-Commit": commit_of(folder)}
            if name in failing:
                return 503, {}, b""
            if not (folder / name).exists():
                return 404, {} if is_mirror else headers | {"X-Error-Code": "EntryNotFound"}, b""
            data = (folder / name).read_bytes()
            return 200, headers | {"ETag": hashlib.sha1(data).hexdigest()}, data

        def do_HEAD(self):
            status, headers, data = self.reply()
            self.send_response(status)
            for item in (headers | {"Content-Length": len(data)}).items():
                self.send_header(*item)
            self.end_headers()
            self.wfile.write(data * (self.command == "GET"))

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cache = str(branches.with_name("cache"))
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": cache,
                "HF_HUB_CACHE": cache,
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_XET": "1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()
