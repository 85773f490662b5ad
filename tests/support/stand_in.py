"""A server on loopback with one habit. Usage: stand_in.py HABIT PORT PID_FOLDER [MODEL].

With a model, it answers from transformers, in the forms that vLLM's and SGLang's sources declare.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

habit, port, pids, *model_folder = sys.argv[1:]
key, lock, models = os.environ.get("MATRIX_API_KEY"), threading.Lock(), []


def load(folder):
    from transformers import AutoModelForCausalLM

    models[:] = [AutoModelForCausalLM.from_pretrained(folder, dtype="float32")]


def sample(prompt, count):
    if not models:
        return [1] * count, [-1.0] * count
    ids, log_probs = list(prompt), []
    for _ in range(count):
        import torch

        with lock, torch.no_grad():
            scores = models[0](torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        ids.append(int(scores.exp().multinomial(1)))
        log_probs.append(float(scores[ids[-1]]))
    return ids[len(prompt) :], log_probs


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
        elif habit == "stalls":
            time.sleep(600)
        elif habit == "echoes_key":
            self.answer(500, {"error": self.headers["Authorization"]})
        elif self.path == "/v1/completions":
            self.complete(body)
        elif self.path == "/generate":
            tokens, log_probs = sample(body["input_ids"], body["sampling_params"]["max_new_tokens"])
            scored = [[log_prob, token, None] for token, log_prob in zip(tokens, log_probs, strict=True)]
            self.answer(200, {"output_ids": tokens, "meta_info": {"output_token_logprobs": scored}})
        else:
            if self.path != "/reset_prefix_cache" and habit != "keeps_weights":
                load(body.get("model_path") or body["kwargs"]["weights_path"])
            self.answer(200, {"success": True})

    def complete(self, body):
        tokens, log_probs = sample(
            body["prompt"], min(body["max_tokens"], 2 if habit == "truncates" else 999)
        )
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
if model_folder:
    load(*model_folder)
Server(("127.0.0.1", int(port)), Handler).serve_forever()
