"""A judge's endpoint, on loopback, that answers as a test tells it to."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def judge_server(answer, read_case=json.loads):
    """`answer(case, request)` gives the judge's text, or a status with headers and a body. This yields the URL.

    `case` is what `read_case` makes of the last message.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"]))) | {"headers": self.headers}
            given = answer(read_case(request["messages"][-1]["content"]), request)
            if isinstance(given, str):
                given = chat_reply(given)
            status, headers, body = given
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"content-type": "application/json", **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def chat_reply(content, *, finish_reason="stop", **fields):
    """Return the status, the headers and the body of a chat completion. `fields` go into its message."""
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": content} | fields}
    return 200, {}, json.dumps({"choices": [choice]})
