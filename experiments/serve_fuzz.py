"""Can schemathesis, from the OpenAPI description alone, get a 5xx out of torchcb serve?

python experiments/serve_fuzz.py

The window is short, so the server also learns from whatever it accepted, and must stay healthy.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.traffic import HOST, SERVE, Connection, started

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


async def health(port: int) -> dict:
    async with Connection(port) as connection:
        return await connection.call("/health")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--examples", type=int, default=300)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        started(*SERVE, Path(folder, "live"), "--window", 0.5) as (_, port),
    ):
        command = [Path(sys.executable).with_name("schemathesis"), "run", "--checks", CHECKS]
        command += ["--max-examples", str(args.examples), f"http://{HOST}:{port}/openapi.json"]
        status = subprocess.run(command, cwd=folder).returncode
        time.sleep(1)
        print(asyncio.run(health(port)))
    raise SystemExit(status)


if __name__ == "__main__":
    main()
