"""`python -m runners.launch.torchrun ARGUMENTS`: torchrun on one node, with its store on loopback.

torchrun's own store listens on every interface, whatever address it is given.
"""

import socket
import sys

import torch.distributed as dist
from torch.distributed import run

_LOOPBACK = "127.0.0.1"


def main() -> None:
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    # TCPStores with `multi_tenant` share one server for each port, so torchrun's rendezvous reuses this
    # server and opens none of its own.
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main(["--nnodes=1", f"--master-addr={_LOOPBACK}", f"--master-port={store.port}", *sys.argv[1:]])


if __name__ == "__main__":
    main()
