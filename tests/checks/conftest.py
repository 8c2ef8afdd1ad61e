import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.checks.agent_server import Events


class Listener(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """Ignore errors: the client may hang up."""


@pytest.fixture
def server():
    """Start a server whose `answer(request)` returns a status, and JSON, Events or some bytes."""
    servers = []

    def start(answer, model="model", statuses=None):
        numbers = itertools.count()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.reply((statuses or {}).get(self.path, 200), {"data": [{"id": model}]})

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                self.reply(
                    *answer(
                        body | dict(self.headers) | {"number": next(numbers), "path": self.path}
                    )
                )

            def reply(self, status, body):
                self.send_response(status)
                self.send_header("Retry-After", "0")
                if isinstance(body, Events):
                    self.send_header("Content-Type", "text/event-stream")
                    events = (*map(json.dumps, body), "[DONE]")
                    body = (f"data: {data}\n\n".encode() for data in events)
                self.end_headers()
                is_json = isinstance(body, dict | list)
                self.wfile.writelines([json.dumps(body).encode()] if is_json else body)

            def log_message(self, *_):
                pass

        servers.append(Listener(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/v1"

    def stop():
        for running in servers:
            running.shutdown()
            running.server_close()

    start.stop = stop
    yield start
    stop()
