"""A server on loopback with one bad habit that no real one has. Usage: stand_in.py HABIT PORT PID_FOLDER."""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

habit, port, pids = sys.argv[1:]
key = os.environ.get("MATRIX_API_KEY")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "served"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if key and self.headers["Authorization"] != f"Bearer {key}":
            self.answer(401, {})
        elif habit == "dies":
            print("the kernel crashed", flush=True)
            os._exit(3)
        elif habit == "raises":
            print("(worker) Traceback (most recent call last):\n(worker) KeyError: 'w13'", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        elif habit == "stalls":
            time.sleep(600)
        elif habit == "echoes_key":
            self.answer(500, {"error": self.headers["Authorization"]})
        else:
            self.complete(2 if habit == "truncates" else body["max_tokens"])

    def complete(self, count):
        tokens, log_probs = [1] * count, [-1.0] * count
        scores = None if habit == "no_log_probs" else {"token_logprobs": log_probs}
        self.answer(200, {"choices": [{"token_ids": tokens, "logprobs": scores, "finish_reason": "length"}]})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 32


print(f"settings: api_key={key}", flush=True)
# A worker in a session of its own, which no signal to the server's group reaches.
has_worker = habit not in ("dies_at_start", "outlasts_job")
workers = [subprocess.Popen(["sleep", "600"], start_new_session=True).pid] if has_worker else []
for pid in (os.getpid(), *workers):
    Path(pids, f"{habit}.{pid}").touch()
if habit == "dies_at_start":
    sys.exit("no such flag")
if habit == "outlasts_job":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.kill(os.getppid(), signal.SIGKILL)  # the rank that started it, which then cannot stop it
if habit in ("never_ready", "outlasts_job"):
    time.sleep(600)
Server(("127.0.0.1", int(port)), Handler).serve_forever()
