"""Run as a script: a two-node Ray cluster on the loopback, until its standard input closes."""

import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
try:
    for _ in range(2):
        cluster.add_node(
            num_cpus=1, num_gpus=0, object_store_memory=80 * 2**20, include_dashboard=False
        )
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
