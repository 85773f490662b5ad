"""What is asked of the Hub, with a stand-in for it on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

CONFIG = json.dumps({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}).encode()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        is_config = self.path.endswith("/config.json")
        self.send_response(200 if is_config else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"config"')
        self.send_header("Content-Length", str(len(CONFIG) * is_config))
        self.end_headers()
        return is_config

    def do_GET(self):
        if self.do_HEAD():
            self.wfile.write(CONFIG)


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def test_a_quantized_model_is_refused_on_its_config_alone(run_matrix, hub, tmp_path):
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "",
        "no_proxy": "127.0.0.1",
    }
    run = run_matrix("model=someone/awq", env=env)
    assert run.code == 2
    assert "Model someone/awq: Its weights are quantized with awq, and matrix reads only" in run.stderr
    assert {path for path in hub.paths if "someone" in path} == {"/someone/awq/resolve/main/config.json"}
