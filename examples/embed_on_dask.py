"""Embeds each line of a text file across Dask workers, which each load the model once.

python examples/embed_on_dask.py README.md -o vectors.npy [--scheduler tcp://HOST:8786]
"""

import argparse
from pathlib import Path
from typing import Any

import cloudpickle
import embed_with_fastembed
import numpy as np
from distributed import Client, LocalCluster, Worker, WorkerPlugin, get_worker

import onnxruntime_ep_coreml as coreml

BATCH_SIZE = 8


class Embedder(WorkerPlugin):
    """Dask sets it up in every worker, also in those that join later."""

    name = "embedder"

    def setup(self, worker: Worker) -> None:
        with coreml.prefer() as preference:
            self.model = embed_with_fastembed.load_model()
        (self.session,) = preference.sessions


def embed(lines: list[str]) -> list[Any]:
    return list(get_worker().plugins[Embedder.name].model.embed(lines))


def report(dask_worker: Worker) -> coreml.Report:
    return coreml.report(dask_worker.plugins[Embedder.name].session)


def local_cluster() -> LocalCluster:
    return LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def embed_all(client: Client, lines: list[str]) -> list[Any]:
    cloudpickle.register_pickle_by_value(embed_with_fastembed)  # remote workers lack that file
    client.register_plugin(Embedder())
    batches = [lines[start : start + BATCH_SIZE] for start in range(0, len(lines), BATCH_SIZE)]
    return [vector for batch in client.gather(client.map(embed, batches)) for vector in batch]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("vectors.npy"))
    parser.add_argument("--scheduler", help="a cluster's address; by default, two workers on 127.0.0.1")
    arguments = parser.parse_args()

    lines = embed_with_fastembed.read_lines(arguments.text)
    with Client(arguments.scheduler or local_cluster()) as client:
        np.save(arguments.output, embed_all(client, lines))
        for address, result in client.run(report).items():
            print(f"{address}\n{result}\n")
    print(f"Wrote {len(lines)} vectors to {arguments.output}.")


if __name__ == "__main__":
    main()
