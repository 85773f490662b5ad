import subprocess
import sys

SHOW_LISTENERS = """
import os, psutil
sockets = psutil.Process().parent().net_connections()
print(*(f"{each.laddr.ip}:{each.laddr.port}" for each in sockets if each.status == "LISTEN"))
print(f"127.0.0.1:{os.environ['MASTER_PORT']}", os.environ["TORCHELASTIC_USE_AGENT_STORE"])
"""


def test_the_ranks_are_sent_to_the_only_store_and_it_is_on_loopback():
    command = "-m", "runners.launch.torchrun", "--no-python", sys.executable, "-c", SHOW_LISTENERS
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    listening, given = done.stdout.splitlines()
    assert given == f"{listening} True"
