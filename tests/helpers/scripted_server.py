"""An OpenAI-compatible server whose faults a test scripts. As a program, it is a node's server: `... MODEL PORT`."""

import json
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 10, "completion_tokens": 5}


def completion(text, finish_reason="stop", **choice):
    """Returns the status and the body of a reply with this text."""
    message = {"role": "assistant", "content": text}
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason, **choice}], "usage": USAGE}


def refusal(status, message="No.", **headers):
    return status, {"error": {"message": message}}, headers


def prompt_of(body):
    return body["messages"][-1]["content"]


def shout(body):
    return completion(prompt_of(body).upper())


class ScriptedServer(ThreadingHTTPServer):
    """Answers each request by `answer`, which takes its body and gives a status, a body and any headers.

    Attributes:
        requests: The time, path, headers and body of each request.
        most_in_flight: The most requests that it has held at once.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, answer=shout, latency=0, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer = answer
        self.latency = latency
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()

    @property
    def bodies(self):
        return [body for *_, body in self.requests]

    @property
    def prompts(self):
        return list(map(prompt_of, self.bodies))

    @property
    def keys(self):
        return {headers["Authorization"] for _, _, headers, _ in self.requests}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self._reply(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append((time.monotonic(), self.path, self.headers, body))
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(server.latency)
        reply = server.answer(body)
        with server.lock:
            server.in_flight -= 1
        self._reply(*reply)

    def _reply(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def scripted(answer=shout, latency=0):
    with ScriptedServer(answer, latency) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _tell_process_id_or_crash(body):
    if prompt_of(body) == "crash":
        print("The weights have caught fire.", flush=True)
        os._exit(7)
    return completion(str(os.getpid()))


if __name__ == "__main__":
    ScriptedServer(_tell_process_id_or_crash, port=int(sys.argv[2])).serve_forever()
