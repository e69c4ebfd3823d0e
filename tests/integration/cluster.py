"""A Ray cluster of several nodes on this machine, in a process of its own that takes orders on stdin."""

import json
import os
import sys

from ray.cluster_utils import Cluster

cluster, nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False}), {}
print(json.dumps({"address": cluster.address, "auth": os.environ.get("RAY_AUTH_MODE", "disabled")}), flush=True)
for line in sys.stdin:
    order = json.loads(line)
    if "remove" in order:
        cluster.remove_node(nodes.pop(order["remove"]), allow_graceful=False)
        print("{}", flush=True)
    else:
        node = cluster.add_node(**order)
        nodes[node.node_id[:8]] = node
        print(json.dumps({"id": node.node_id[:8]}), flush=True)
cluster.shutdown()
