"""Serve posteriors on this machine's loopback address."""

import argparse
from pathlib import Path

import uvicorn

from examples.service.app import create_app
from examples.service.model import make_task

parser = argparse.ArgumentParser(prog="python -m examples.service", description=__doc__)
parser.add_argument("--artifact", type=Path, default="service.fa", help="trained if it is absent")
parser.add_argument("--updates", type=int, help="train for fewer updates than the default")
parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
options = parser.parse_args()

uvicorn.run(
    create_app(make_task, options.artifact, options.updates),
    host="127.0.0.1",
    port=options.port,
    access_log=False,
    ws_max_size=2**20,
    timeout_graceful_shutdown=2,  # a client that follows a retraining would hold it up
)
